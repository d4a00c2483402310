#include "runtime/blame.h"

#include "runtime/numbers.h"

#include <stdarg.h>

// Controls, characters that are invisible or reorder a line, and what is no character.
static bool is_hidden(uint32_t point) {
    static const uint32_t RANGES[][2] = {{0, 0x1F},        {0x7F, 0xA0},         {0xAD, 0xAD},
                                         {0x61C, 0x61C},   {0x2000, 0x200F},     {0x2028, 0x202F},
                                         {0x205F, 0x206F}, {0xD800, 0xF8FF},     {0xFEFF, 0xFEFF},
                                         {0xFFF0, 0xFFFF}, {0x40000, UINT32_MAX}};
    for (size_t i = 0; i < COUNT(RANGES); i++)
        if (point >= RANGES[i][0] && point <= RANGES[i][1]) return true;
    return false;
}

// The bytes of the printable character that begins the text, or 0. A library has no say in the
// locale, which mbrtowc and iswprint would follow.
static int printable_length(const unsigned char *text) {
    static const uint32_t LEAST[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*text < 0x80) return !is_hidden(*text);
    int length = *text >= 0xF8 ? 0 : *text >= 0xF0 ? 4 : *text >= 0xE0 ? 3 : 2 * (*text >= 0xC0);
    uint32_t point = *text & 0x7FU >> length;
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80) return 0;
        point = point << 6 | (text[i] & 0x3F);
    }
    return point >= LEAST[length] && !is_hidden(point) ? length : 0;
}

// Appends as much of `text` as fits in `room`, and returns the new length.
static size_t append_escaped(char *message, size_t length, size_t room, const char *text) {
    while (*text && length + sizeof "\\xff" <= room) {
        int bytes = printable_length((const unsigned char *)text);
        char *end = message + length;
        length += (size_t)(bytes ? snprintf(end, room - length, "%.*s", bytes, text)
                                 : snprintf(end, room - length, "\\x%02x", (unsigned char)*text));
        text += bytes ? bytes : 1;
    }
    return length;
}

void nib_blame(nib_context *context, const char *path, const char *format, ...) {
    enum { PATH_TAIL = 160 };
    char reason[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);

    size_t cut = strlen(path) > PATH_TAIL ? strlen(path) - PATH_TAIL : 0;
    size_t length = (size_t)snprintf(context->message, MESSAGE_BYTES, "%s", cut ? "..." : "");
    length = append_escaped(context->message, length, MESSAGE_BYTES / 2, path + cut);
    length += (size_t)snprintf(context->message + length, MESSAGE_BYTES - length, ": ");
    append_escaped(context->message, length, MESSAGE_BYTES, reason);
}
