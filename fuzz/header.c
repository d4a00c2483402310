// A safetensors file. An input that begins with '{' is a header, a line break and the data, and
// gets the right length put before it. Any other input is the file itself.
// Every tensor must agree with its own shape, and be readable to its last byte.
#include "folder.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input rest = {data, size};
    if (size > 0 && data[0] == '{') {
        const input header = take_until(&rest, '\n');
        write_safetensors("model.safetensors", header, rest);
    } else {
        write_file("model.safetensors", rest);
    }
    open_tensors();
    return 0;
}
