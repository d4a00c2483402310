// A head that is tied to the embedding is not stored. Its name is made to find the embedding.
#include "model/layer.h"
#include "model/roles.h"
#include "runtime/numbers.h"

#include <linkhash.h>

// The names of an embedding of tokens. Where an encoder and a decoder share one, it comes first.
static const char *const EMBEDDINGS[] = {
    "shared model.shared",
    "*embed_tokens *wte *embed_in word_embeddings transformer.word_embeddings backbone.embedding*"};

// "lm_head" serves every model, and these have a name of their own too.
static const struct {
    const char *models, *head;
} OTHER_HEADS[] = {
    {"gpt_neox*", "embed_out"}, {"whisper moonshine", "proj_out"}, {"biogpt", "output_projection"}};

// transformers ties them unless the configuration says otherwise.
static bool is_tied(json_object *model) {
    json_object *tied = nib_member(model, "tie_word_embeddings");
    if (!tied) tied = nib_member(nib_member(model, "text_config"), "tie_word_embeddings");
    return model && (!tied || json_object_get_boolean(tied));
}

// NULL unless exactly one embedding matches.
static const nib_layer *only_embedding(const nib_checkpoint *checkpoint, const char *names) {
    const nib_layer *found = NULL, *layer;
    for (size_t i = 0; (layer = nib_checkpoint_layer_at(checkpoint, i)); i++) {
        if (layer->role != NIB_LAYER_EMBEDDING || layer->in_tower || layer->in_draft ||
            !is_among(layer->name, names))
            continue;
        if (found) return NULL;
        found = layer;
    }
    return found;
}

static bool stores_head(const nib_checkpoint *checkpoint) {
    const nib_layer *layer;
    for (size_t i = 0; (layer = nib_checkpoint_layer_at(checkpoint, i)); i++)
        if (!layer->in_draft &&
            (nib_may_be_tied(layer->name) || is_among(layer->name, "output output_projection")))
            return true;
    return false;
}

static nib_status tie(nib_checkpoint *checkpoint, const char *head, const nib_layer *embedding) {
    if (!embedding || nib_checkpoint_layer(checkpoint, head)) return NIB_OK;
    NEED(lh_table_insert(checkpoint->layers.by_name, head, embedding) == 0);
    return NIB_OK;
}

nib_status nib_tie_head(const struct settings *settings) {
    nib_checkpoint *checkpoint = settings->checkpoint;
    if (checkpoint->gguf)
        return tie(checkpoint, "output", nib_checkpoint_layer(checkpoint, "token_embd"));
    if (!is_tied(settings->model) || stores_head(checkpoint)) return NIB_OK;
    const nib_layer *embedding = NULL;
    for (size_t i = 0; i < COUNT(EMBEDDINGS) && !embedding; i++)
        embedding = only_embedding(checkpoint, EMBEDDINGS[i]);
    for (size_t i = 0; i < COUNT(OTHER_HEADS); i++)
        if (is_model(checkpoint, OTHER_HEADS[i].models))
            TRY(tie(checkpoint, OTHER_HEADS[i].head, embedding));
    return tie(checkpoint, "lm_head", embedding);
}
