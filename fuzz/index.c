// An index of shards, in a folder that holds the files "one", "two" and "both".
// Every tensor must be readable, and every shard must lie in the folder.
#include "folder.h"

#include <string.h>

#define TENSOR(name, begin, end)                                                                   \
    "\"" name "\":{\"dtype\":\"F16\",\"shape\":[1,2],\"data_offsets\":[" #begin "," #end "]}"

static void write_shard(const char *name, const char *header, size_t bytes) {
    static const uint8_t zeros[8];
    write_safetensors(name, (input){(const uint8_t *)header, strlen(header)},
                      (input){zeros, bytes});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool written;
    if (!written) {
        write_shard("one", "{" TENSOR("a", 0, 4) "," TENSOR("b", 4, 8) "}", 8);
        write_shard("two", "{" TENSOR("c", 0, 4) "}", 4);
        write_shard("both", "{" TENSOR("a", 0, 4) "," TENSOR("c", 4, 8) "}", 8);
        written = true;
    }
    write_file("model.safetensors.index.json", (input){data, size});
    open_tensors();
    return 0;
}
