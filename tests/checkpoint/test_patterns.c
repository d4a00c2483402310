#include "checkpoint/pattern.h"
#include "support/harness.h"

#include <regex.h>
#include <stdio.h>
#include <string.h>

static bool matches(const char *pattern, const char *text) {
    int64_t budget = 10000000;
    assert_null(nib_pattern_check(pattern));
    bool matched = nib_pattern_matches(pattern, text, &budget);
    assert_true(budget >= 0);
    char needle[MOST_PATTERN_BYTES];
    nib_pattern_needle(pattern, needle);
    assert_true(!matched || strstr(text, needle));
    return matched;
}

// Appends a pattern in the syntax that POSIX shares with Python.
static char *random_pattern(char *end, int depth) {
    static const char *const ATOMS[] = {"a", "b", ".", "\\.", "[ab]", "[^a]", "[a-c]"};
    static const char *const REPEATS[] = {"", "", "", "*", "+", "?", "{2}", "{1,2}", "{2,}"};
    for (int64_t count = 1 + random_below(3); count > 0; count--) {
        if (depth && random_below(3) == 0) {
            end = random_pattern(stpcpy(end, "("), depth - 1);
            if (random_below(2)) end = random_pattern(stpcpy(end, "|"), depth - 1);
            end = stpcpy(end, ")");
        } else {
            end = stpcpy(end, ATOMS[random_below(COUNT(ATOMS))]);
        }
        end = stpcpy(end, REPEATS[random_below(COUNT(REPEATS))]);
    }
    return end;
}

static void it_agrees_with_the_c_library(void **state) {
    int matched = 0;
    for (int i = 0; i < 1000; i++) {
        char pattern[1024] = "^", text[8] = "";
        stpcpy(random_pattern(pattern + 1, 1), i % 2 ? "$" : "");
        regex_t reference;
        assert_int_equal(regcomp(&reference, pattern, REG_EXTENDED | REG_NOSUB), 0);
        for (size_t length = 0; length < sizeof text - 1; length++) {
            set_case("%s on %s", pattern, text);
            bool expected = regexec(&reference, text, 0, NULL, 0) == 0;
            assert_int_equal(matches(pattern + 1, text), expected);
            matched += expected;
            text[length] = "aabc."[random_below(5)];
        }
        regfree(&reference);
    }
    assert_in_range(matched, 1000, 6000);
}

static void it_reads_python_s_additions(void **state) {
    assert_true(matches(".*\\.\\d{1,2}\\.(?:gate|up)_\\w+?$", "layers.12.up_proj"));
    assert_false(matches(".*\\.\\d{1,2}\\.(?:gate|up)_\\w+?$", "layers.123.up_proj"));
    assert_true(matches("(?!.*experts).*proj", "mlp.up_proj"));
    assert_false(matches("(?!.*experts).*proj", "experts.up_proj"));
    assert_true(matches("(?=m)[\\w.]*\\D$", "mlp.0.x"));
    assert_false(matches("proj", "up_proj"));
    assert_true(matches("x|", "anything"));
}

static void other_syntax_is_refused(void **state) {
    static const char *const BAD[] = {"(",     "a)",      "[a",     "[",    "a\\", "*a", "a**",
                                      "(?i)a", "(?<!a)b", "(a)\\1", "\\bx", "a++", "(?"};
    for (size_t i = 0; i < COUNT(BAD); i++) {
        set_case("%s", BAD[i]);
        assert_non_null(nib_pattern_check(BAD[i]));
    }
}

static void a_whole_name_is_recognized(void **state) {
    char name[MOST_PATTERN_BYTES];
    assert_true(nib_pattern_is_literal("^a\\.0\\.b$", name));
    assert_string_equal(name, "a.0.b");
    nib_pattern_needle(".*\\.layers\\.12?\\.up", name);
    assert_string_equal(name, ".layers.1");
    assert_false(nib_pattern_is_literal("^a\\.0", name));
    assert_false(nib_pattern_is_literal("a.0$", name));
    assert_false(nib_pattern_is_literal("a\\d$", name));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(it_agrees_with_the_c_library),
        TEST(it_reads_python_s_additions),
        TEST(other_syntax_is_refused),
        TEST(a_whole_name_is_recognized),
    };
    return RUN_ON_EVERY_TIER(tests);
}
