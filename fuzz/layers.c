// A model's configuration and layers, which are then read, cut, expanded and packed.
// A shard must have the values of the whole layer. Opening must succeed exactly when a survey finds
// no fault, but for stacks of unlike experts.
//
// The input is lines of text, from which a well-formed safetensors file is made:
//
//   @config.json {"quantization_config": ...}    a file, by one of the names below
//   a.qweight I32 8 32                           a tensor, with its shape and random contents
//   a.g_idx I32 64 = 0 1 1 0                     or with these integers, repeated
//   a.state U8 40 = {"blocksize":64}             or with this text, and then spaces
#include "folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TENSORS = 64, MOST_DATA_BYTES = 1 << 18, MOST_WORDS = 40 };

static void write_config(input line) {
    static const char *const names[] = {"config.json", "quantize_config.json", "quant_config.json",
                                        "hf_quant_config.json"};
    const input name = take_until(&line, ' ');
    for (size_t at = 0; at < sizeof names / sizeof *names; at++)
        if (name.size == 1 + strlen(names[at]) && !memcmp(name.data + 1, names[at], name.size - 1))
            write_file(names[at], line);
}

static size_t split(input line, char **words) {
    char *text = memcpy(allocate(line.size + 1), line.data, line.size);
    text[line.size] = '\0';
    size_t count = 0;
    for (char *word = strtok(text, " "); word && count < MOST_WORDS; word = strtok(NULL, " "))
        words[count++] = word;
    return count;
}

static void add_tensor(input line, FILE *header, uint8_t *data, size_t *used) {
    char *words[MOST_WORDS];
    const size_t count = split(line, words);
    const size_t width = count < 2 ? 0 : (size_t)dtype_bytes(words[1]);
    size_t bytes = width, shape_end = 2;
    for (; shape_end < count && *words[shape_end] != '='; shape_end++)
        if (__builtin_mul_overflow(bytes, strtoull(words[shape_end], NULL, 10), &bytes)) return;
    if (!width || bytes > MOST_DATA_BYTES - *used) return;

    fprintf(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", words[0], words[1]);
    for (size_t at = 2; at < shape_end; at++)
        fprintf(header, "%s%llu", at > 2 ? "," : "", strtoull(words[at], NULL, 10));
    fprintf(header, "],\"data_offsets\":[%zu,%zu]}", *used, *used + bytes);

    fill_randomly(data + *used, bytes, *used);
    const size_t first = shape_end + 1;
    const bool is_text = first < count && *words[first] == '{';
    for (size_t at = 0, length = is_text ? strlen(words[first]) : 0; is_text && at < bytes; at++)
        data[*used + at] = at < length ? (uint8_t)words[first][at] : ' ';
    for (size_t at = 0; !is_text && first < count && at < bytes / width; at++) {
        const int64_t value = strtoll(words[first + at % (count - first)], NULL, 10);
        memcpy(data + *used + at * width, &value, width);
    }
    *used += bytes;
}

static void write_model(input text) {
    char *json;
    size_t length, used = 0;
    uint8_t *data = allocate(MOST_DATA_BYTES);
    FILE *header = open_memstream(&json, &length);
    REQUIRE(header);
    fputs("{\"__metadata__\":{}", header);
    remove_files();
    for (int lines = 0; text.size > 0 && lines < MOST_TENSORS; lines++) {
        const input line = take_until(&text, '\n');
        if (line.size > 0 && line.data[0] == '@')
            write_config(line);
        else
            add_tensor(line, header, data, &used);
    }
    fputs("}", header);
    REQUIRE(fclose(header) == 0);
    write_safetensors("model.safetensors", (input){(uint8_t *)json, length}, (input){data, used});
    free(json);
}

static bool read_part(const nib_layer *layer, const nib_part *part, nib_quantized *quantized) {
    size_t bytes;
    return accepted(nib_layer_read_size(context(), layer, part, &bytes)) &&
           accepted(nib_layer_read(context(), layer, part, allocate(bytes), bytes, quantized));
}

static bool pack_part(const nib_layer *layer, const nib_part *part, const char *format) {
    const nib_layers_options options = {.size = sizeof options, .parts = part, .format = format};
    nib_weight *weight = NULL;
    const bool packed = accepted(nib_layers_pack(context(), &layer, 1, &options, &weight));
    nib_weight_destroy(weight);
    return packed;
}

// Every way to a part of a sound layer must work, and give the same values.
static void check_layer(const nib_layer *layer, input *choices) {
    nib_quantized quantized;
    if (layer->fault) {
        REQUIRE(!read_part(layer, NULL, &quantized) && !pack_part(layer, NULL, NULL));
        return;
    }
    REQUIRE(layer->rows > 0 && layer->columns > 0 && layer->experts >= 0);
    const nib_part part = draw_part(choices, layer->experts, layer->rows, layer->columns);
    const bool is_float = strcmp(layer->convention, "float") == 0;
    const bool packed =
        pack_part(layer, &part, is_float ? draw_name(choices, nib_format_at) : NULL);
    const bool was_read = read_part(layer, &part, &quantized);
    const nib_matrix whole = new_floats(layer->experts, layer->rows, layer->columns);
    if (!accepted(nib_layer_expand(context(), layer, NULL, &whole)))
        return; // some value is out of range

    REQUIRE(is_float || (packed && was_read));
    if (was_read) {
        const nib_matrix values = decode(&quantized);
        require_values(&values, &whole, layer->rows, &part, 0);
    }
    const nib_matrix values =
        new_floats(part.experts.end - part.experts.begin, part.rows.end - part.rows.begin,
                   part.columns.end - part.columns.begin);
    REQUIRE(nib_layer_expand(context(), layer, &part, &values) == NIB_OK);
    require_values(&values, &whole, layer->rows, &part, 0);
    nib_layer_release(layer);
}

// The one fault that nib_checkpoint_open lets pass, since each expert can still be read.
static bool has_unlike_experts(const nib_layer *layer) {
    return layer->members && strstr(layer->fault, "read them one at a time");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_model((input){data, size});
    uint8_t random[1024];
    fill_randomly(random, sizeof random, size);
    input choices = {random, sizeof random};

    nib_checkpoint *checkpoint;
    const bool opened = accepted(nib_checkpoint_open(context(), folder(), &checkpoint));
    nib_checkpoint_close(checkpoint);
    bool sound = accepted(nib_checkpoint_survey(context(), folder(), &checkpoint));
    if (sound) {
        check_tensors(checkpoint);
        sound = !nib_checkpoint_config(checkpoint)->fault;
        for (size_t at = 0; at < nib_checkpoint_layer_count(checkpoint); at++) {
            const nib_layer *layer = nib_checkpoint_layer_at(checkpoint, at);
            REQUIRE(nib_checkpoint_layer(checkpoint, layer->name) == layer);
            check_layer(layer, &choices);
            sound &= !layer->fault || has_unlike_experts(layer);
        }
    }
    REQUIRE(sound == opened);
    nib_checkpoint_close(checkpoint);
    release_all();
    return 0;
}
