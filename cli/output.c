#include "output.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

void complain(const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    (void)fflush(stdout);
    (void)fputs("nibblas: ", stderr);
    print_text(stderr, message);
    (void)fputc('\n', stderr);
}

// Not exit(), after which a leak checker would report all that the callers still hold.
void quit(exit_code code) { _Exit((int)code); }

void must(const nib_context *context, nib_status status) {
    if (status == NIB_OK) return;
    bool is_usage =
        status == NIB_INVALID_ARGUMENT || status == NIB_UNSUPPORTED || status == NIB_EXISTS;
    DIE(is_usage ? EXIT_USAGE : EXIT_TROUBLE, "%s", nib_last_error(context));
}

// Steps over one character, or over one byte and gives WEOF where the text is not UTF-8.
static wint_t next_character(const char **text) {
    enum { LAST_CHARACTER = 0x10FFFF };
    wchar_t character = 0;
    mbstate_t state = {0};
    size_t length = mbrtowc(&character, *text, strnlen(*text, 4), &state);
    bool valid = length <= 4 && character <= LAST_CHARACTER;
    *text += valid ? length : 1;
    return valid ? (wint_t)character : WEOF;
}

// The C library counts the marks that reorder a line as printable.
static bool is_printable(wint_t character) {
    bool reorders = (character >= 0x202A && character <= 0x202E) ||
                    (character >= 0x2066 && character <= 0x2069);
    return iswprint(character) && !reorders;
}

void print_text(FILE *stream, const char *text) {
    while (*text) {
        const char *byte = text;
        bool printable = is_printable(next_character(&text));
        for (; byte < text; byte++)
            (void)fprintf(stream, printable ? "%c" : "\\x%02x", (unsigned char)*byte);
    }
}

void print_json_text(const char *text) {
    enum { REPLACEMENT = 0xFFFD, LAST_ESCAPABLE = 0xFFFF };
    const char *unwritten = text;
    while (*text) {
        const char *start = text;
        wint_t character = next_character(&text);
        if (character != WEOF && (is_printable(character) || character > LAST_ESCAPABLE)) continue;
        (void)fwrite(unwritten, 1, (size_t)(start - unwritten), stdout);
        printf("\\u%04x", character == WEOF ? REPLACEMENT : character);
        unwritten = text;
    }
    puts(unwritten);
}

struct phrase phrase(const char *format, ...) {
    struct phrase made;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

static struct phrase in_units(double value, const char *const *units, size_t count) {
    size_t unit = 0;
    for (; value >= 999.5 && unit + 1 < count; unit++) value /= 1000;
    int decimals = unit == 0 ? 0 : (value < 99.95) + (value < 9.995);
    return phrase("%.*f %s", decimals, value, units[unit]);
}

struct phrase in_bytes(double bytes) {
    static const char *const UNITS[] = {"B", "kB", "MB", "GB", "TB"};
    return in_units(bytes, UNITS, COUNT(UNITS));
}

struct phrase in_seconds(double seconds) {
    static const char *const UNITS[] = {"ns", "us", "ms", "s"};
    return in_units(seconds * 1e9, UNITS, COUNT(UNITS));
}

struct phrase counted(int64_t count, const char *noun) {
    return phrase("%" PRId64 " %s%s", count, noun, count == 1 ? "" : "s");
}
