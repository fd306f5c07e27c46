/* A bundle's driver table for CUDA 12 or later, on the driver API. Link with -lcuda.
 *
 * A device's name is its number. The bundle shares the primary context with the process's other
 * CUDA libraries, and leaves each thread's current context as it found it.
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "xlapy_driver.h"

/* A kernel's parameters may take 4,096 bytes. */
#define MOST_ARGUMENTS (4096 / sizeof(CUdeviceptr))

typedef struct {
  CUdevice device;
  CUcontext context;
  CUstream stream;
  char *message;
} Gpu;

typedef struct {
  CUmodule module;
  CUfunction functions[];
} Module;

/* `call` is the text of a call, which starts with the function's name. */
static int check(const Gpu *gpu, CUresult result, const char *call) {
  const char *name;
  if (result == CUDA_SUCCESS) return 0;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  snprintf(gpu->message, XLAPY_DRIVER_MESSAGE_SIZE, "%s in %.*s", name, (int)strcspn(call, "("), call);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? XLAPY_DRIVER_OUT_OF_MEMORY : XLAPY_DRIVER_FAILED;
}

static int leave(int status) {
  CUcontext popped;
  cuCtxPopCurrent(&popped);
  return status;
}

#define CHECK(call) check(gpu, call, #call)
/* The same, with the context current. */
#define IN_CONTEXT(call) \
  (CHECK(cuCtxPushCurrent(gpu->context)) ? XLAPY_DRIVER_FAILED : leave(check(gpu, call, #call)))
/* For a call whose failure could not be helped, and must not replace the message of its cause. */
#define DESTROY(call) \
  if (cuCtxPushCurrent(gpu->context) == CUDA_SUCCESS) leave((int)(call))

static int out_of_host_memory(char *message) {
  strcpy(message, "the host is out of memory");
  return XLAPY_DRIVER_OUT_OF_MEMORY;
}

static void cuda_close(void *device) {
  Gpu *gpu = device;
  if (gpu->stream) {
    DESTROY(cuStreamDestroy(gpu->stream));
  }
  if (gpu->context) cuDevicePrimaryCtxRelease(gpu->device);
  free(gpu);
}

static int cuda_open(const char *name, char *message, void **device) {
  Gpu *gpu;
  CUcontext context;
  CUstream stream = NULL;
  int status;
  if (strlen(name) > 4 || name[strspn(name, "0123456789")]) {
    snprintf(message, XLAPY_DRIVER_MESSAGE_SIZE, "'%.200s' is not the number of a GPU", name);
    return XLAPY_DRIVER_FAILED;
  }
  if ((*device = gpu = calloc(1, sizeof *gpu)) == NULL) return out_of_host_memory(message);
  gpu->message = message;
  status = CHECK(cuInit(0));
  if (!status) status = CHECK(cuDeviceGet(&gpu->device, atoi(name)));
  if (!status) status = CHECK(cuDevicePrimaryCtxRetain(&context, gpu->device));
  if (!status) gpu->context = context;
  if (!status) status = IN_CONTEXT(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  if (!status) gpu->stream = stream;
  if (status) cuda_close(gpu);
  return status;
}

static int cuda_allocate(void *device, size_t size, xlapy_memory *memory) {
  const Gpu *gpu = device;
  CUdeviceptr address = 0;
  const int status = IN_CONTEXT(cuMemAlloc(&address, size));
  memory->address = address;
  return status;
}

static void cuda_deallocate(void *device, xlapy_memory memory) {
  const Gpu *gpu = device;
  DESTROY(cuMemFree(memory.address));
}

static void cuda_unload(void *device, void *loaded) {
  const Gpu *gpu = device;
  Module *module = loaded;
  DESTROY(cuModuleUnload(module->module));
  free(module);
}

static int cuda_load(void *device, const xlapy_code *code, void **loaded) {
  const Gpu *gpu = device;
  char log[XLAPY_DRIVER_MESSAGE_SIZE] = "";
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  /* A number is passed in place of its pointer. */
  void *values[] = {log, (void *)(uintptr_t)sizeof log};
  Module *module = malloc(sizeof *module + code->kernel_count * sizeof(CUfunction));
  int status;
  if ((*loaded = module) == NULL) return out_of_host_memory(gpu->message);
  if ((status = IN_CONTEXT(cuModuleLoadDataEx(&module->module, code->image, 2, options, values))) != 0) {
    const size_t used = strlen(gpu->message);
    if (*log) snprintf(gpu->message + used, XLAPY_DRIVER_MESSAGE_SIZE - used, ":\n%.3800s", log);
    free(module);
    return status;
  }
  for (size_t at = 0; !status && at < code->kernel_count; ++at)
    status = IN_CONTEXT(cuModuleGetFunction(&module->functions[at], module->module, code->kernels[at]));
  if (status) cuda_unload(device, module);
  return status;
}

static CUdeviceptr address_of(xlapy_place place) { return place.memory.address + place.offset; }

static int cuda_copy_in(void *device, xlapy_place to, const void *from, size_t size) {
  const Gpu *gpu = device;
  return IN_CONTEXT(cuMemcpyHtoDAsync(address_of(to), from, size, gpu->stream));
}

static int cuda_copy_out(void *device, void *to, xlapy_place from, size_t size) {
  const Gpu *gpu = device;
  return IN_CONTEXT(cuMemcpyDtoHAsync(to, address_of(from), size, gpu->stream));
}

static int cuda_copy_within(void *device, xlapy_place to, xlapy_place from, size_t size) {
  const Gpu *gpu = device;
  return IN_CONTEXT(cuMemcpyDtoDAsync(address_of(to), address_of(from), size, gpu->stream));
}

static int cuda_launch(void *device, void *loaded, const xlapy_launch *launch) {
  const Gpu *gpu = device;
  const CUfunction function = ((const Module *)loaded)->functions[launch->kernel];
  CUdeviceptr addresses[MOST_ARGUMENTS];
  /* The driver takes a pointer to each argument, and has copied them all when it returns. */
  void *arguments[MOST_ARGUMENTS];
  if (launch->argument_count > MOST_ARGUMENTS) {
    strcpy(gpu->message, "it has more arguments than CUDA allows");
    return XLAPY_DRIVER_FAILED;
  }
  for (size_t at = 0; at < launch->argument_count; ++at) {
    addresses[at] = address_of(launch->arguments[at]);
    arguments[at] = &addresses[at];
  }
  return IN_CONTEXT(cuLaunchKernel(function, launch->tasks, 1, 1, launch->threads, 1, 1, 0, gpu->stream,
                                   launch->argument_count ? arguments : NULL, NULL));
}

static int cuda_wait(void *device) {
  const Gpu *gpu = device;
  return IN_CONTEXT(cuStreamSynchronize(gpu->stream));
}

static int cuda_begin_recording(void *device) {
  const Gpu *gpu = device;
  /* In the default mode, it would forbid calls such as cuMemAlloc on every other thread. */
  return IN_CONTEXT(cuStreamBeginCapture(gpu->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
}

static int cuda_end_recording(void *device, void **recording) {
  const Gpu *gpu = device;
  CUgraph graph = NULL;
  CUgraphExec executable = NULL;
  int status = IN_CONTEXT(cuStreamEndCapture(gpu->stream, &graph));
  if (status) return status;
  status = IN_CONTEXT(cuGraphInstantiateWithFlags(&executable, graph, 0));
  *recording = executable;
  DESTROY(cuGraphDestroy(graph));
  return status;
}

static int cuda_replay(void *device, void *recording) {
  const Gpu *gpu = device;
  return IN_CONTEXT(cuGraphLaunch(recording, gpu->stream));
}

static void cuda_destroy_recording(void *device, void *recording) {
  const Gpu *gpu = device;
  DESTROY(cuGraphExecDestroy(recording));
}

const xlapy_driver xlapy_cuda_driver = {
    .version = 1,
    .open = cuda_open,
    .close = cuda_close,
    .allocate = cuda_allocate,
    .deallocate = cuda_deallocate,
    .load = cuda_load,
    .unload = cuda_unload,
    .copy_in = cuda_copy_in,
    .copy_out = cuda_copy_out,
    .copy_within = cuda_copy_within,
    .launch = cuda_launch,
    .wait = cuda_wait,
    .begin_recording = cuda_begin_recording,
    .end_recording = cuda_end_recording,
    .replay = cuda_replay,
    .destroy_recording = cuda_destroy_recording,
};
