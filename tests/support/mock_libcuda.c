/* A mock of the CUDA driver, under NVIDIA's own header. It aborts on a call that breaks a rule.
 *
 * Work is put off until a wait, which is the worst that a GPU may do. It cannot run PTX: the image's
 * last line names a library with the same kernels, as the `cuda` backend's emulator compiles them.
 */
#include <assert.h>
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { MOST_WORK = 512, MOST_ARGUMENTS = 16, MOST_KERNELS = 64 };

struct CUfunc_st {
  int (*run)(CUdeviceptr *arguments, int blocks, int threads);
  int argument_count;
};
struct CUmod_st {
  char *ptx;
  void *library;
  int count;
  struct CUfunc_st functions[MOST_KERNELS];
};
/* A launch if it has a function, and otherwise a copy. */
typedef struct {
  CUfunction function;
  CUdeviceptr arguments[MOST_ARGUMENTS];
  unsigned blocks, threads;
  void *to;
  const void *from;
  size_t size;
} Work;
typedef struct {
  int count;
  Work work[MOST_WORK];
} List;

int calls_until_failure, live_objects;
static int is_initialised, context_users, context_depth;
static List *queue, *capture;

#define MAY_FAIL(error) \
  if (!--calls_until_failure) return error
#define IN_CONTEXT assert(context_users && context_depth == 1)
#define ON_STREAM(stream) \
  IN_CONTEXT;             \
  assert((List *)stream == queue)

static void *make(size_t size) {
  void *object = NULL;
  assert(!posix_memalign(&object, 256, size));
  ++live_objects;
  return memset(object, 0, size);
}

static CUresult destroy(void *object) {
  IN_CONTEXT;
  assert(object);
  free(object);
  --live_objects;
  return CUDA_SUCCESS;
}

static CUresult destroy_when_idle(void *object) {
  assert(!queue->count && !capture);
  return destroy(object);
}

static CUresult add(List *list, Work work) {
  assert(list->count < MOST_WORK);
  list->work[list->count++] = work;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY    ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_INVALID_PTX    ? "CUDA_ERROR_INVALID_PTX"
          : error == CUDA_ERROR_INVALID_DEVICE ? "CUDA_ERROR_INVALID_DEVICE"
                                               : "CUDA_ERROR_UNKNOWN";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  is_initialised = !flags;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  assert(is_initialised);
  MAY_FAIL(CUDA_ERROR_INVALID_DEVICE);
  *device = 100 + ordinal;
  return ordinal < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  assert(device >= 100);
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  *context = (CUcontext)&context_users;
  ++context_users, ++live_objects;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  assert(device >= 100 && context_users && !context_depth);
  --context_users, --live_objects;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  assert(context == (CUcontext)&context_users);
  ++context_depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  IN_CONTEXT;
  *context = (CUcontext)&context_users;
  --context_depth;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  assert(flags == CU_STREAM_NON_BLOCKING);
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  *stream = (CUstream)(queue = make(sizeof *queue));
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return destroy_when_idle(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
  ON_STREAM(stream);
  assert(!capture);
  for (Work *each = queue->work; each < queue->work + queue->count; ++each) {
    if (each->function)
      assert(!each->function->run(each->arguments, (int)each->blocks, (int)each->threads));
    else
      memcpy(each->to, each->from, each->size);
  }
  queue->count = 0;
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  IN_CONTEXT;
  assert(size);
  MAY_FAIL(CUDA_ERROR_OUT_OF_MEMORY);
  *address = (CUdeviceptr)memset(make(size), 0xFF, size);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { return destroy_when_idle((void *)address); }

static CUresult copy(void *to, const void *from, size_t size, CUstream stream) {
  ON_STREAM(stream);
  assert(size && !capture);
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  return add(queue, (Work){.to = to, .from = from, .size = size});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  return copy((void *)to, from, size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(to, (void *)from, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy((void *)to, (void *)from, size, stream);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options,
                            void **values) {
  IN_CONTEXT;
  assert(count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER);
  assert(options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
  if (!--calls_until_failure) {
    memset(values[0], 0, (size_t)values[1]);
    strcpy(values[0], "ptxas: the mock's log");
    return CUDA_ERROR_INVALID_PTX;
  }
  *module = make(sizeof **module);
  (*module)->ptx = strdup(image);
  assert(((*module)->library = dlopen(strrchr(image, '\n') + strlen("\n// "), RTLD_NOW)));
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  dlclose(module->library);
  free(module->ptx);
  return destroy_when_idle(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  char entry[256];
  IN_CONTEXT;
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  snprintf(entry, sizeof entry, ".entry %s(", name);
  const char *at = strstr(module->ptx, entry);
  assert(at && module->count < MOST_KERNELS);
  *function = &module->functions[module->count++];
  for (; *at != ')'; ++at) (*function)->argument_count += !strncmp(at, ".param ", strlen(".param "));
  assert(((*function)->run = dlsym(module->library, name)));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
  Work work = {.function = function, .blocks = grid_x, .threads = block_x};
  ON_STREAM(stream);
  assert(grid_x && block_x && block_x <= 1024 && grid_y * grid_z * block_y * block_z == 1);
  assert(!shared_bytes && !extra && function->argument_count <= MOST_ARGUMENTS);
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  for (int at = 0; at < function->argument_count; ++at) work.arguments[at] = *(CUdeviceptr *)arguments[at];
  return add(capture ? capture : queue, work);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ON_STREAM(stream);
  assert(!capture && mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  capture = make(sizeof *capture);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  ON_STREAM(stream);
  assert((*graph = (CUgraph)capture));
  capture = NULL;
  if (--calls_until_failure) return CUDA_SUCCESS;
  destroy(*graph);
  *graph = NULL;
  return CUDA_ERROR_UNKNOWN;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  IN_CONTEXT;
  assert(!flags);
  MAY_FAIL(CUDA_ERROR_OUT_OF_MEMORY);
  *executable = memcpy(make(sizeof(List)), graph, sizeof(List));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const List *list = (const List *)executable;
  ON_STREAM(stream);
  MAY_FAIL(CUDA_ERROR_UNKNOWN);
  for (int at = 0; at < list->count; ++at) add(queue, list->work[at]);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }
