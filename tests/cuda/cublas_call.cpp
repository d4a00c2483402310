// cublas.cu, which the emulator leaves out, against the real cuBLASLt as far as that goes without a
// card. The library builds the descriptors, and the calls that need a device are replaced by ones
// that read them back and multiply as the manual says.
#include "cuda/common/cublas.cu" // NOLINT(bugprone-suspicious-include)
#include "emulator/halves.h"

#include <cstdio>
#include <cstring>
#include <vector>

namespace {

bool offers_algorithm = true;
int failures;

void expect(bool passed, const char *what) {
    if (!passed && failures++ < 10) printf("FAILED: %s\n", what);
}

template <class Value, class Owner, class Attribute>
Value attribute(cublasStatus_t (*get)(Owner, Attribute, void *, size_t, size_t *), Owner owner,
                Attribute name) {
    Value value = {};
    size_t written = 0;
    expect(get(owner, name, &value, sizeof value, &written) == CUBLAS_STATUS_SUCCESS,
           "reading an attribute back");
    return value;
}

float load(const void *data, nib_dtype dtype, int64_t index) {
    if (dtype == NIB_F32) return static_cast<const float *>(data)[index];
    return emulator::widen(dtype, static_cast<const uint16_t *>(data)[index]);
}

// A column-major matrix, after its transposition if it has one.
struct operand {
    const void *data;
    nib_dtype dtype;
    int64_t rows, columns, row_step, column_step;

    operand(const void *elements, cublasLtMatrixLayout_t layout, int32_t transposition)
        : data(elements) {
        auto get = cublasLtMatrixLayoutGetAttribute;
        auto type = attribute<uint32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
        dtype = type == CUDA_R_16F ? NIB_F16 : type == CUDA_R_16BF ? NIB_BF16 : NIB_F32;
        rows = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
        columns = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_COLS);
        row_step = 1;
        column_step = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_LD);
        expect(attribute<int32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL,
               "a layout is column-major");
        if (transposition == CUBLAS_OP_N) return;
        std::swap(rows, columns);
        std::swap(row_step, column_step);
    }

    float at(int64_t row, int64_t column) const {
        return load(data, dtype, row * row_step + column * column_step);
    }
};

cublasStatus_t succeed(cublasLtHandle_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t choose(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                      cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                      cublasLtMatmulPreference_t preference, int, cublasLtMatmulHeuristicResult_t *,
                      int *count) {
    auto get = cublasLtMatmulPreferenceGetAttribute;
    expect(attribute<uint32_t>(get, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) ==
               CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
           "splits are reduced in f32");
    expect(attribute<uint64_t>(get, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) == 256,
           "the workspace's size is passed on");
    *count = offers_algorithm;
    return CUBLAS_STATUS_SUCCESS;
}

// D = alpha op(A) op(B), with one bias for each row of D. Only an f32 D is needed here.
cublasStatus_t multiply(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void *alpha,
                        const void *a_data, cublasLtMatrixLayout_t a_layout, const void *b_data,
                        cublasLtMatrixLayout_t b_layout, const void *beta, const void *,
                        cublasLtMatrixLayout_t, void *d_data, cublasLtMatrixLayout_t d_layout,
                        const cublasLtMatmulAlgo_t *, void *, size_t, cudaStream_t) {
    auto get = cublasLtMatmulDescGetAttribute;
    operand a(a_data, a_layout, attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_TRANSA));
    operand b(b_data, b_layout, attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_TRANSB));
    operand d(d_data, d_layout, CUBLAS_OP_N);
    auto epilogue = attribute<uint32_t>(get, operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
    auto bias = attribute<const void *>(get, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    expect(attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) ==
               CUBLAS_COMPUTE_32F,
           "sums are f32");
    if (a.rows != d.rows || a.columns != b.rows || b.columns != d.columns || d.dtype != NIB_F32 ||
        load(beta, NIB_F32, 0) != 0)
        return CUBLAS_STATUS_INVALID_VALUE;
    for (int64_t i = 0; i < d.rows * d.columns; i++) {
        int64_t row = i % d.rows, column = i / d.rows;
        float sum = 0;
        for (int64_t k = 0; k < a.columns; k++) sum += a.at(row, k) * b.at(k, column);
        static_cast<float *>(d_data)[row + column * d.column_step] =
            load(alpha, NIB_F32, 0) * sum +
            (epilogue == CUBLASLT_EPILOGUE_BIAS ? load(bias, NIB_F32, row) : 0);
    }
    return CUBLAS_STATUS_SUCCESS;
}

void check_product(cublas *lt, nib_dtype dtype, bool has_bias) {
    // Two rows of x and three of w, of two inputs each, with a 9 in every gap.
    auto halves = [=](std::initializer_list<float> values) {
        std::vector<uint16_t> made;
        for (float value : values) made.push_back(emulator::narrow(dtype, value));
        return made;
    };
    auto x = halves({1, 2, 9, 3, -4}), w = halves({5, 6, 9, 9, 7, 8, 9, 9, -1, 2});
    std::vector<float> bias = {100, 200, 300}, y(8, 9), wanted = {17, 23, 3, 9, 9, -9, -11, -11};
    for (int n = 0; has_bias && n < 6; n++) wanted[n / 3 * 5 + n % 3] += bias[n % 3];
    gemm problem = {
        dtype,    NIB_F32, 2, 3, 2,       x.data(), w.data(), has_bias ? bias.data() : nullptr,
        y.data(), 3,       4, 5, nullptr, 256};
    bool accepted = nib_cublas_multiply(lt, &problem, nullptr);
    expect(accepted == offers_algorithm, "it multiplies just when there is an algorithm");
    expect(y == (offers_algorithm ? wanted : std::vector<float>(8, 9)), "y = x w^T + bias");
}

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
extern "C" void *__real_dlsym(void *library, const char *name);
extern "C" void *__wrap_dlsym(void *library, const char *name) {
    void *real = __real_dlsym(library, name);
    auto is = [&](const char *other) { return real && strcmp(name, other) == 0; };
    if (is("cublasLtCreate") || is("cublasLtDestroy")) return reinterpret_cast<void *>(succeed);
    if (is("cublasLtMatmulAlgoGetHeuristic")) return reinterpret_cast<void *>(choose);
    return is("cublasLtMatmul") ? reinterpret_cast<void *>(multiply) : real;
}
// NOLINTEND(bugprone-reserved-identifier)

int main() {
    cublas *lt = nib_cublas_open();
    expect(lt, "cuBLASLt and all its functions are found");
    if (!lt) return 1;
    check_product(lt, NIB_F16, false);
    check_product(lt, NIB_BF16, true);
    offers_algorithm = false;
    check_product(lt, NIB_BF16, false);
    nib_cublas_close(lt);
    return failures != 0;
}
