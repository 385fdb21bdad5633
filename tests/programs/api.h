/* Assertions for programs that use tandem.h. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tandem.h>

static const char *(*last_error)(void) = tandem_last_error;

#define CHECK(condition) check_condition(condition, #condition, __LINE__)
#define CHECK_OK(call) CHECK((call) == TANDEM_OK)
#define CHECK_ERROR(call, status, expected_text) \
    CHECK((call) == TANDEM_ERROR_##status && strstr(last_error(), expected_text))

static void check_condition(bool is_true, const char *condition, int line) {
    if (is_true) return;
    fprintf(stderr, "line %d: check failed: %s\nlast error: %s\n", line, condition, last_error());
    exit(1);
}
