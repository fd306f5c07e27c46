/* A bundle's driver table for the `device` scaffold, whose device the host simulates.
 *
 * The image is a shared library of kernels `void name(void *const *operands, int64_t task)`.
 * Each call does its work at once. For a real device, call your own driver in each function.
 */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "xlapy_driver.h"

typedef struct {
  void *library;
  void (*kernels[])(void *const *operands, int64_t task);
} Module;

/* This device has no state but where its messages go. */
static int fail(void *device, int status, const char *reason) {
  snprintf(device, XLAPY_DRIVER_MESSAGE_SIZE, "%s", reason);
  return status;
}

static int host_open(const char *name, char *message, void **device) {
  *device = message;
  return *name ? fail(message, XLAPY_DRIVER_FAILED, "there is only the default device") : 0;
}

static void host_close(void *device) { (void)device; }

static int host_allocate(void *device, size_t size, xlapy_memory *memory) {
  const int error = posix_memalign(&memory->pointer, 64, size);
  return error ? fail(device, XLAPY_DRIVER_OUT_OF_MEMORY, strerror(error)) : 0;
}

static void host_deallocate(void *device, xlapy_memory memory) {
  (void)device;
  free(memory.pointer);
}

static void host_unload(void *device, void *module) {
  (void)device;
  if (((Module *)module)->library) dlclose(((Module *)module)->library);
  free(module);
}

/* dlopen takes only a file. */
static int open_library(void *device, const xlapy_code *code, void **library) {
  const char *folder = getenv("TMPDIR");
  char path[4096];
  int file, status = 0;
  snprintf(path, sizeof path, "%s/kernels.XXXXXX", folder && *folder ? folder : "/tmp");
  if ((file = mkstemp(path)) < 0) return fail(device, XLAPY_DRIVER_FAILED, strerror(errno));
  if (write(file, code->image, code->size) != (ssize_t)code->size)
    status = fail(device, XLAPY_DRIVER_FAILED, "cannot write a temporary file");
  else if ((*library = dlopen(path, RTLD_NOW)) == NULL)
    status = fail(device, XLAPY_DRIVER_FAILED, dlerror());
  close(file);
  unlink(path);
  return status;
}

static int host_load(void *device, const xlapy_code *code, void **loaded) {
  Module *module = calloc(1, sizeof *module + code->kernel_count * sizeof *module->kernels);
  int status;
  if ((*loaded = module) == NULL) return fail(device, XLAPY_DRIVER_OUT_OF_MEMORY, strerror(ENOMEM));
  status = open_library(device, code, &module->library);
  for (size_t at = 0; !status && at < code->kernel_count; ++at) {
    const void *address = dlsym(module->library, code->kernels[at]);
    memcpy(&module->kernels[at], &address, sizeof address);
    if (!address) status = fail(device, XLAPY_DRIVER_FAILED, dlerror());
  }
  if (status) host_unload(device, module);
  return status;
}

static void *address_of(xlapy_place place) { return (char *)place.memory.pointer + place.offset; }

static int host_copy_in(void *device, xlapy_place to, const void *from, size_t size) {
  (void)device;
  memcpy(address_of(to), from, size);
  return 0;
}

static int host_copy_out(void *device, void *to, xlapy_place from, size_t size) {
  (void)device;
  memcpy(to, address_of(from), size);
  return 0;
}

static int host_copy_within(void *device, xlapy_place to, xlapy_place from, size_t size) {
  return host_copy_in(device, to, address_of(from), size);
}

static int host_launch(void *device, void *module, const xlapy_launch *launch) {
  void *operands[launch->argument_count + 1];
  (void)device;
  for (size_t at = 0; at < launch->argument_count; ++at) operands[at] = address_of(launch->arguments[at]);
  for (uint32_t task = 0; task < launch->tasks; ++task)
    ((Module *)module)->kernels[launch->kernel](operands, task);
  return 0;
}

static int host_wait(void *device) {
  (void)device;
  return 0;
}

const xlapy_driver host_driver = {
    .version = 1,
    .open = host_open,
    .close = host_close,
    .allocate = host_allocate,
    .deallocate = host_deallocate,
    .load = host_load,
    .unload = host_unload,
    .copy_in = host_copy_in,
    .copy_out = host_copy_out,
    .copy_within = host_copy_within,
    .launch = host_launch,
    .wait = host_wait,
};
