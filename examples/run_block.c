// Runs a prompt through the first transformer block of a Llama checkpoint, in any convention, and
// then through its head. It prints the logits of the next token, one to a line.
#include <nibblas/checkpoint.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { Q, K, V, O, GATE, UP, DOWN, EMBEDDING, HEAD, LAYERS };

static const char *const NAMES[LAYERS] = {"model.layers.0.self_attn.q_proj",
                                          "model.layers.0.self_attn.k_proj",
                                          "model.layers.0.self_attn.v_proj",
                                          "model.layers.0.self_attn.o_proj",
                                          "model.layers.0.mlp.gate_proj",
                                          "model.layers.0.mlp.up_proj",
                                          "model.layers.0.mlp.down_proj",
                                          "model.embed_tokens",
                                          "lm_head"};

static nib_context *context;
static nib_checkpoint *checkpoint;
static nib_weight *weights[LAYERS];

static void require(bool condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(nib_status status) { require(status == NIB_OK, nib_last_error(context)); }

// A number from config.json. An engine would use its JSON parser.
static double setting(const char *quoted_key, double otherwise) {
    const char *key = strstr(nib_checkpoint_config(checkpoint)->text, quoted_key);
    const char *colon = key ? strchr(key, ':') : NULL;
    return colon ? strtod(colon + 1, NULL) : otherwise;
}

static nib_matrix new_matrix(int64_t rows, int64_t columns) {
    float *data = calloc((size_t)(rows * columns), sizeof *data);
    require(data, "out of memory");
    return (nib_matrix){data, NIB_F32, rows, columns, 0};
}

static float *row_of(const nib_matrix *matrix, int64_t row) {
    return (float *)matrix->data + row * matrix->columns;
}

static void load_weights(void) {
    const nib_layer *layers[LAYERS];
    for (int i = 0; i < LAYERS; i++) {
        layers[i] = nib_checkpoint_layer(checkpoint, NAMES[i]);
        require(layers[i] && !layers[i]->extras[NIB_BIAS], "a layer is missing or has a bias");
        if (i == HEAD && layers[HEAD] == layers[EMBEDDING])
            weights[HEAD] = weights[EMBEDDING]; // a tied head needs no copy of its own
        else
            check(nib_layers_pack(context, &layers[i], 1, NULL, &weights[i]));
    }
}

// The RMS norm, which is light enough to be the engine's own.
static void normalize(const nib_matrix *x, const char *name, const nib_matrix *y) {
    nib_matrix stored, gains = new_matrix(1, x->columns);
    check(nib_tensor_matrix(context, nib_checkpoint_tensor(checkpoint, name), &stored));
    const char *format = stored.dtype == NIB_F32 ? "f32" : stored.dtype == NIB_F16 ? "f16" : "bf16";
    nib_quantized view = {.format = format, .rows = 1, .columns = stored.columns};
    view.codes.data = stored.data;
    check(nib_dequantize(context, &view, &gains));

    double epsilon = setting("\"rms_norm_eps\"", 1e-6);
    for (int64_t token = 0; token < x->rows; token++) {
        const float *from = row_of(x, token);
        double squares = 0;
        for (int64_t i = 0; i < x->columns; i++) squares += from[i] * from[i];
        float scale = (float)(1 / sqrt(squares / (double)x->columns + epsilon));
        for (int64_t i = 0; i < x->columns; i++)
            row_of(y, token)[i] = from[i] * scale * row_of(&gains, 0)[i];
    }
    free(gains.data);
}

// The rotary embedding of positions.
static void rotate(const nib_matrix *x, int64_t head_size) {
    double base = setting("\"rope_theta\"", 10000);
    for (int64_t token = 0, half = head_size / 2; token < x->rows; token++)
        for (int64_t i = 0; i < half; i++) {
            double angle = (double)token * pow(base, -(double)i / (double)half);
            float cosine = (float)cos(angle), sine = (float)sin(angle);
            for (float *at = row_of(x, token) + i; at < row_of(x, token + 1); at += head_size) {
                float first = at[0], second = at[half];
                at[0] = first * cosine - second * sine;
                at[half] = second * cosine + first * sine;
            }
        }
}

static void attend(const nib_matrix *x, const nib_matrix *y) {
    nib_projection qkv[3];
    for (int i = Q; i <= V; i++)
        qkv[i] = (nib_projection){weights[i], NULL,
                                  new_matrix(x->rows, nib_weight_describe(weights[i]).rows)};
    check(nib_matmul_shared(context, qkv, 3, x, NIB_ACCURATE));

    int64_t size = qkv[Q].y.columns / (int64_t)fmax(setting("\"num_attention_heads\"", 32), 1);
    require(size > 0 && size % 2 == 0 && qkv[Q].y.columns % size == 0 &&
                qkv[K].y.columns % size == 0,
            "num_attention_heads does not suit the weights");
    rotate(&qkv[Q].y, size);
    rotate(&qkv[K].y, size);

    nib_matrix mask = new_matrix(x->rows, x->rows), mixed = new_matrix(x->rows, qkv[Q].y.columns);
    for (int64_t query = 0; query < x->rows; query++)
        for (int64_t key = query + 1; key < x->rows; key++) row_of(&mask, query)[key] = -INFINITY;
    nib_matrix arrays[] = {qkv[Q].y, qkv[K].y, qkv[V].y, mixed};
    nib_head_vectors heads[4];
    for (int i = 0; i < 4; i++)
        heads[i] = (nib_head_vectors){arrays[i].data, NIB_F32, x->rows, arrays[i].columns / size,
                                      size,           0,       0};
    nib_attention_options options = {.size = sizeof options, .mask = &mask};
    check(nib_attention(context, &heads[Q], &heads[K], &heads[V], &heads[O], &options));
    check(nib_matmul(context, weights[O], &mixed, y, NULL));
    for (int i = 0; i < 4; i++) free(arrays[i].data);
    free(mask.data);
}

static void add(const nib_matrix *sum, const nib_matrix *term) {
    for (int64_t i = 0; i < sum->rows * sum->columns; i++) row_of(sum, 0)[i] += row_of(term, 0)[i];
}

static void run_block(const nib_matrix *hidden) {
    nib_matrix x = new_matrix(hidden->rows, hidden->columns), y = new_matrix(x.rows, x.columns);
    normalize(hidden, "model.layers.0.input_layernorm.weight", &x);
    attend(&x, &y);
    add(hidden, &y);
    normalize(hidden, "model.layers.0.post_attention_layernorm.weight", &x);
    check(nib_mlp(context, weights[GATE], weights[UP], weights[DOWN], &x, NULL, &y, NULL));
    add(hidden, &y);
    free(x.data);
    free(y.data);
}

int main(int count, char **arguments) {
    require(count >= 3, "usage: run_block FOLDER TOKEN_ID...");
    check(nib_context_create(NULL, &context));
    check(nib_checkpoint_open(context, arguments[1], &checkpoint));
    const char *type = nib_checkpoint_config(checkpoint)->model_type;
    require(type && strcmp(type, "llama") == 0 && nib_checkpoint_config(checkpoint)->text &&
                setting("\"factor\"", 1) == 1,
            "this example runs only Llama models without RoPE scaling");
    load_weights();

    int64_t tokens = count - 2;
    int32_t *ids = calloc((size_t)tokens, sizeof *ids);
    require(ids, "out of memory");
    for (int64_t i = 0; i < tokens; i++) ids[i] = (int32_t)strtol(arguments[2 + i], NULL, 10);
    nib_matrix hidden = new_matrix(tokens, nib_weight_describe(weights[EMBEDDING]).columns);
    check(nib_gather_rows(context, weights[EMBEDDING], ids, &hidden));

    run_block(&hidden);

    nib_matrix last = {row_of(&hidden, tokens - 1), NIB_F32, 1, hidden.columns, 0};
    nib_matrix logits = new_matrix(1, nib_weight_describe(weights[HEAD]).rows);
    normalize(&last, "model.norm.weight", &last);
    check(nib_matmul(context, weights[HEAD], &last, &logits, NULL));
    for (int64_t i = 0; i < logits.columns; i++) printf("%.7g\n", row_of(&logits, 0)[i]);

    free(logits.data);
    free(hidden.data);
    free(ids);
    if (weights[HEAD] == weights[EMBEDDING]) weights[HEAD] = NULL;
    for (int i = 0; i < LAYERS; i++) nib_weight_destroy(weights[i]);
    nib_checkpoint_close(checkpoint);
    nib_context_destroy(context);
    return 0;
}
