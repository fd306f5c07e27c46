/* Takes the bundle "net" from init to free again and again, each time with a later call failing.
 * It prints each error, and aborts if one is missed, leaves anything behind, or spoils the next run.
 * The bundle has one input and one output. What stands in for the driver defines the two counts. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "net.h"

extern int calls_until_failure, live_objects;

void *__real_calloc(size_t count, size_t size);
void *__real_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size) {
  return --calls_until_failure ? __real_calloc(count, size) : NULL;
}
void *__wrap_malloc(size_t size) { return --calls_until_failure ? __real_malloc(size) : NULL; }

static char weights[NET_CONSTANT_MEM_SIZE], x[NET_INPUT_0_SIZE];
static char y[NET_OUTPUT_0_SIZE], expected[NET_OUTPUT_0_SIZE];

/* Whether a call failed. With 0, none does. */
static int live_once(int failing_call) {
  const net_bundle_config config = {.weights = weights, .weights_size = sizeof weights};
  const net_bundle_tensor input = {x, sizeof x, NET_INPUT_0_RANK, NET_INPUT_0_SHAPE};
  net_bundle_tensor output = {.data = y, .size = sizeof y};
  net_bundle bundle;
  calls_until_failure = failing_call;
  int code = net_bundle_init(&bundle, &config);
  const int is_open = !code;
  if (is_open) code = net_bundle_run(&bundle, &input, &output);
  assert((code != 0) == (failing_call && calls_until_failure <= 0));
  if (code) printf("%d %s%c", code, net_bundle_message(&bundle, code), 0);
  calls_until_failure = 0;
  if (is_open) {
    if (!failing_call) memcpy(expected, y, sizeof y);
    memset(y, 0xFF, sizeof y);
    assert(!net_bundle_run(&bundle, &input, &output) && !memcmp(y, expected, sizeof y));
    net_bundle_free(&bundle);
  }
  assert(live_objects == 0);
  return code != 0;
}

int main(void) {
  FILE *file = fopen("net.weights.bin", "rb");
  assert(file && fread(weights, sizeof weights, 1, file) && !fclose(file));
  live_once(0);
  for (int call = 1; live_once(call); ++call) continue;
  return 0;
}
