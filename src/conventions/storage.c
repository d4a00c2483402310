// Plans a layer's tensors, and checks a caller's against the plan.
#include "conventions/tensors.h"

static const struct convention *const CONVENTIONS[] = {
    &nib_float_convention,
    &nib_gptq_convention,
    &nib_gptq_v2_convention,
    &nib_awq_convention,
    &nib_compressed_tensors_convention,
    &nib_modelopt_convention,
    &nib_fp8_convention,
    &nib_gpt_oss_convention,
    &nib_quark_convention,
    &nib_mlx_convention,
};

static const char *const ROLE_NAMES[] = {"codes",        "scales", "zero points",
                                         "global scale", "g_idx",  "shape"};

const char *nib_convention_at(size_t index) {
    return index < COUNT(CONVENTIONS) ? CONVENTIONS[index]->name : NULL;
}

static nib_status find_convention(nib_context *context, const nib_stored *stored,
                                  const struct convention **convention) {
    REQUIRE_POINTER(context, stored);
    REQUIRE(context, stored->convention, "the convention's name is NULL");
    REQUIRE(context, memchr(stored->format, '\0', sizeof stored->format),
            "the format's name is not terminated");
    for (size_t i = 0; i < COUNT(CONVENTIONS); i++) {
        *convention = CONVENTIONS[i];
        if (strcmp(stored->convention, CONVENTIONS[i]->name) == 0) return NIB_OK;
    }
    return FAIL(context, NIB_INVALID_ARGUMENT,
                "unknown convention \"%.64s\": expected float, gptq, gptq-v2, awq, "
                "compressed-tensors, modelopt, fp8, gpt-oss, quark or mlx",
                stored->convention);
}

static nib_status measure(nib_context *context, struct storage *storage) {
    const nib_stored *stored = &storage->stored;
    nib_quantized whole = {.format = stored->format,
                           .experts = stored->experts,
                           .rows = stored->rows,
                           .columns = stored->columns,
                           .scale_dtype = stored->scale_dtype};
    TRY(nib_check_view(context, &whole, VIEW_SHAPE, &storage->whole));
    if (has_plain_planes(&storage->whole.format)) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "%s cannot hold %s, since it has no tensors for its planes", stored->convention,
                stored->format);
}

static nib_status describe(nib_context *context, const struct convention *convention,
                           struct storage *storage) {
    memset(storage->stored.tensors, 0, sizeof storage->stored.tensors);
    TRY(measure(context, storage));
    TRY(convention->describe(context, storage));
    TRY(nib_follow_dialect(context, storage));
    if (!storage->stored.act_order || storage->stored.tensors[NIB_G_IDX].dtype) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "%s cannot hold %s with act-order", convention->name,
                storage->stored.format);
}

nib_status nib_stored_plan(nib_context *context, nib_stored *stored) {
    REQUIRE_CONTEXT(context);
    const struct convention *convention = NULL;
    TRY(find_convention(context, stored, &convention));
    struct storage storage = {.stored = *stored};
    TRY(measure(context, &storage));
    if (convention->adapt) TRY(convention->adapt(context, &storage.whole.format, &storage.stored));
    TRY(describe(context, convention, &storage));
    *stored = storage.stored;
    for (int role = 0; role < NIB_ROLES; role++)
        if (storage.needs[role] == TOLERATED) stored->tensors[role] = (nib_array){0};
    return NIB_OK;
}

// ---- Checking --------------------------------------------------------------------------------

static int64_t bytes_of_dtype(const char *dtype) {
    return strstr(dtype, "64") ? 8 : strstr(dtype, "32") ? 4 : strstr(dtype, "16") ? 2 : 1;
}

static int64_t elements_of(const nib_array *tensor) {
    int64_t elements = 1;
    for (size_t i = 0; i < tensor->rank; i++) elements *= tensor->shape[i];
    return elements;
}

void nib_add_tensor(struct storage *storage, nib_role role, const char *suffix, const char *dtype,
                    const int64_t *shape, size_t rank) {
    nib_array *tensor = &storage->stored.tensors[role];
    *tensor = (nib_array){.suffix = suffix, .dtype = dtype};
    if (storage->stored.experts) tensor->shape[tensor->rank++] = storage->stored.experts;
    for (size_t i = 0; i < rank; i++) tensor->shape[tensor->rank++] = shape[i];
    tensor->bytes = elements_of(tensor) * bytes_of_dtype(dtype);
}

static bool are_both(const char *a, const char *b, const char *one, const char *other) {
    return (strcmp(a, one) == 0 && strcmp(b, other) == 0) ||
           (strcmp(a, other) == 0 && strcmp(b, one) == 0);
}

// Whether a file may hold `given` where the plan has `planned`.
static bool may_stand_for(const struct storage *storage, nib_role role, const char *given,
                          const char *planned) {
    const nib_format *format = &storage->whole.format;
    if (strcmp(given, planned) == 0 || are_both(given, planned, "I32", "U32")) return true;
    switch (role) {
    case NIB_CODES:
        return format->element == NIB_ELEMENT_E2M1 && are_both(given, planned, "U8", "I8");
    case NIB_SCALES:
        if (format->scale == NIB_SCALE_E4M3) return are_both(given, planned, "U8", "F8_E4M3");
        return strcmp(given, "F8_E8M0") == 0 && !is_integer(format->element);
    case NIB_GLOBAL_SCALE: return dtype_named(given) >= 0;
    case NIB_SHAPE: return strcmp(given, "I32") == 0;
    default: return false;
    }
}

// Axes of length 1 move no byte, so they do not count.
static bool same_shape(const int64_t *a, size_t a_rank, const int64_t *b, size_t b_rank) {
    for (size_t i = 0, j = 0;; i++, j++) {
        while (i < a_rank && a[i] == 1) i++;
        while (j < b_rank && b[j] == 1) j++;
        if (i == a_rank || j == b_rank) return i == a_rank && j == b_rank;
        if (a[i] != b[j]) return false;
    }
}

static bool may_broadcast(const struct storage *storage, nib_role role, const char *dtype) {
    if (role == NIB_SCALES)
        return storage->whole.format.scale == NIB_SCALE_FLOAT &&
               (!storage->groups_first || storage->stored.dialect.transposed);
    return role == NIB_GLOBAL_SCALE || (role == NIB_ZEROS && bytes_of_dtype(dtype) == 1);
}

// The elements that `given` has, or 0 if its shape will not do.
static int64_t accepted_elements(const struct storage *storage, nib_role role,
                                 const nib_array *given) {
    const nib_array *planned = &storage->stored.tensors[role];
    const int64_t *experts = &storage->whole.arrays.experts;
    if (same_shape(given->shape, given->rank, planned->shape, planned->rank))
        return elements_of(planned);
    if (!may_broadcast(storage, role, planned->dtype)) return 0;
    if (same_shape(given->shape, given->rank, experts, 1)) return *experts;
    return same_shape(given->shape, given->rank, NULL, 0);
}

enum { SHAPE_TEXT_BYTES = 24 * NIB_MAX_RANK };

static const char *shape_text(const nib_array *tensor, char text[SHAPE_TEXT_BYTES]) {
    int length = 0;
    text[0] = '\0';
    for (size_t i = 0; i < tensor->rank; i++)
        length += snprintf(text + length, SHAPE_TEXT_BYTES - (size_t)length, "%s%" PRId64,
                           i ? ", " : "", tensor->shape[i]);
    return text;
}

static nib_status adopt_tensor(nib_context *context, struct storage *storage, nib_role role,
                               const nib_array *given) {
    const nib_stored *stored = &storage->stored;
    nib_array *planned = &storage->stored.tensors[role];
    if (!given->dtype) {
        REQUIRE(context, !planned->dtype || storage->needs[role] != REQUIRED,
                "\"%s\" is missing, but %s in %s needs it", planned->suffix, stored->format,
                stored->convention);
        *planned = (nib_array){0};
        return NIB_OK;
    }
    REQUIRE(context, planned->dtype, "there is a tensor for the %s, but %s in %s has none",
            ROLE_NAMES[role], stored->format, stored->convention);
    REQUIRE(context, given->rank <= NIB_MAX_RANK, "\"%s\" has %zu axes; the most is %d",
            planned->suffix, given->rank, NIB_MAX_RANK);

    char given_text[SHAPE_TEXT_BYTES], planned_text[SHAPE_TEXT_BYTES];
    int64_t elements = accepted_elements(storage, role, given);
    REQUIRE(context, elements && may_stand_for(storage, role, given->dtype, planned->dtype),
            "\"%s\" is %.16s [%s], but %" PRId64 " x %" PRId64 " of %s in %s needs %s [%s]",
            planned->suffix, given->dtype, shape_text(given, given_text), stored->rows,
            stored->columns, stored->format, stored->convention, planned->dtype,
            shape_text(planned, planned_text));
    planned->dtype = given->dtype;
    planned->bytes = elements * bytes_of_dtype(given->dtype);
    planned->data = given->data;
    REQUIRE(context, given->bytes == planned->bytes,
            "\"%s\" has %" PRId64 " bytes, but its shape takes %" PRId64, planned->suffix,
            given->bytes, planned->bytes);
    return NIB_OK;
}

nib_status nib_storage_of(nib_context *context, const nib_stored *stored, struct storage *storage) {
    const struct convention *convention = NULL;
    TRY(find_convention(context, stored, &convention));
    const nib_array *scales = &stored->tensors[NIB_SCALES], *zeros = &stored->tensors[NIB_ZEROS];
    *storage = (struct storage){.stored = *stored};
    storage->stored.scale_dtype = (nib_dtype)larger(dtype_named(scales->dtype), NIB_F32);
    storage->byte_zeros = zeros->dtype && strcmp(zeros->dtype, "I8") == 0;
    TRY(describe(context, convention, storage));
    for (int role = 0; role < NIB_ROLES; role++)
        TRY(adopt_tensor(context, storage, (nib_role)role, &stored->tensors[role]));
    return NIB_OK;
}

nib_status nib_stored_check(nib_context *context, const nib_stored *stored) {
    REQUIRE_CONTEXT(context);
    struct storage storage;
    return nib_storage_of(context, stored, &storage);
}

nib_status nib_check_reachable(nib_context *context, const struct storage *storage) {
    TRY(nib_require_host(context));
    for (int role = 0; role < NIB_ROLES; role++) {
        const nib_array *tensor = &storage->stored.tensors[role];
        REQUIRE(context, tensor->data || !tensor->dtype, "the data of \"%s\" is NULL",
                tensor->suffix);
    }
    return NIB_OK;
}

nib_status nib_check_apart_from_tensors(nib_context *context, const struct storage *storage,
                                        struct region region) {
    struct region tensors[NIB_ROLES];
    for (int role = 0; role < NIB_ROLES; role++) {
        const nib_array *tensor = &storage->stored.tensors[role];
        tensors[role] = array_region(tensor->suffix, tensor->data, tensor->bytes);
    }
    return nib_check_apart(context, region, tensors, NIB_ROLES);
}

bool nib_is_broadcast(const struct storage *storage, nib_role role) {
    const nib_array *tensor = &storage->stored.tensors[role];
    return tensor->dtype && tensor->bytes < elements_of(tensor) * bytes_of_dtype(tensor->dtype);
}

nib_plane nib_tensor_plane(const struct storage *storage, nib_role role) {
    const nib_array *tensor = &storage->stored.tensors[role];
    int64_t each = tensor->bytes / storage->whole.arrays.experts;
    if (nib_is_broadcast(storage, role))
        return (nib_plane){tensor->data, 0,
                           tensor->bytes == bytes_of_dtype(tensor->dtype) ? 0 : each};
    return (nib_plane){tensor->data, each / leading_axis(storage, tensor), each};
}
