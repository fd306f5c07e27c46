/* The example of xlapy 0.1 for dense.mlir, as a user may have kept it. */
/* An example caller.
 *
 *   cc main.c dense.o -o dense
 *   ./dense [INPUT.bin ...] [OUTPUT.bin ...]
 *
 * Each file holds one tensor's raw bytes. An input with no file is zero, and an output with none
 * has its first values printed.
 */
#include <stdio.h>
#include <stdlib.h>

#include "dense.h"

static void dense_fail(const char *problem, const char *subject) {
  fprintf(stderr, "%s %s\n", problem, subject);
  exit(1);
}

static uint8_t *dense_allocate(size_t size) {
  uint8_t *block = (uint8_t *)calloc(size + DENSE_MEM_ALIGN, 1);
  if (!block) dense_fail("out of", "memory");
  return block + (0 - (uintptr_t)block) % DENSE_MEM_ALIGN;
}

uint8_t *dense_load(uint8_t *place, size_t size, const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) dense_fail("cannot open", path);
  if (fread(place, 1, size, file) != size || fgetc(file) != EOF) dense_fail("wrong size:", path);
  fclose(file);
  return place;
}

void dense_save(const uint8_t *place, size_t size, const char *path) {
  FILE *file = fopen(path, "wb");
  if (!file || fwrite(place, 1, size, file) != size || fclose(file)) dense_fail("cannot write", path);
}

#define DENSE_GIVE(input) \
  if (*dense_path) dense_load(dense_io + input, input##_SIZE, *dense_path++)

#define DENSE_TAKE(output, type) \
  if (*dense_path) { \
    dense_save(dense_io + output, output##_SIZE, *dense_path++); \
  } else { \
    const type *value = (const type *)(dense_io + output); \
    const type *end = value + output##_SIZE / sizeof(type); \
    printf("%s:", #output); \
    for (int shown = 0; shown < 10 && value < end; ++shown) printf(" %g", (double)*value++); \
    printf("%s\n", value < end ? " ..." : ""); \
  }

int main(int dense_argc, char **dense_argv) {
  char **dense_path = dense_argv + (dense_argc > 0);
  uint8_t *dense_weights = dense_load(dense_allocate(DENSE_CONSTANT_MEM_SIZE), DENSE_CONSTANT_MEM_SIZE, "dense.weights.bin");
  uint8_t *dense_io = dense_allocate(DENSE_MUTABLE_MEM_SIZE);
  uint8_t *dense_scratch = dense_allocate(DENSE_ACTIVATIONS_MEM_SIZE);

  DENSE_GIVE(DENSE_INPUT_0);
  if (dense(dense_weights, dense_io, dense_scratch)) return 1;
  DENSE_TAKE(DENSE_OUTPUT_0, float);
  if (*dense_path) dense_fail("no tensor is left for", *dense_path);
  return 0;
}
