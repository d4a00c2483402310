// What the command prints, and how it ends.
#ifndef NIBBLAS_CLI_OUTPUT_H
#define NIBBLAS_CLI_OUTPUT_H

#include <nibblas/nibblas.h>

#include <inttypes.h>
#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

typedef enum exit_code {
    EXIT_OK = 0,
    EXIT_WRONG_RESULT = 1,
    EXIT_USAGE = 2,
    EXIT_TROUBLE = 3, // with a file, or with memory
} exit_code;

// Prints "nibblas: message" to standard error.
PRINTF_LIKE(1) void complain(const char *format, ...);
_Noreturn void quit(exit_code code);
#define DIE(code, ...) (complain(__VA_ARGS__), quit(code))

// Ends the command with the library's message, unless the call succeeded.
void must(const nib_context *context, nib_status status);

// Prints text that came from outside, escaping all that is not a printable character.
void print_text(FILE *stream, const char *text);

// The same for one line of JSON, with its own escapes, to standard output.
void print_json_text(const char *text);

// Returned by value, so that one printf can hold several.
struct phrase {
    char text[64];
};
PRINTF_LIKE(1) struct phrase phrase(const char *format, ...);
struct phrase in_bytes(double bytes);
struct phrase in_seconds(double seconds);
struct phrase counted(int64_t count, const char *noun);

#endif
