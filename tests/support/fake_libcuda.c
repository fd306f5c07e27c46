/* Stands in for libcuda.so.1, with NVIDIA's prototypes. It prints what each call receives. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long Word; /* A handle, a device address or a size. */

#define DEFINE(name, parameters, effect, ...) \
  static int name parameters {                \
    effect;                                   \
    printf(#name __VA_ARGS__);                \
    puts("");                                 \
    return fflush(stdout);                    \
  }
#define ON_HANDLE(name) DEFINE(name, (Word handle), , " %lx", handle)
#define COPY(name) \
  DEFINE(name, (Word to, Word from, Word n, Word s), , " %lx %lx %lu %lx", to, from, n, s)

DEFINE(cuInit, (unsigned flags), , " %u", flags)
DEFINE(cuDeviceGetCount, (int *count), *count = 2, "")
DEFINE(cuDeviceGet, (int *device, int ordinal), *device = ordinal, " %d", ordinal)
DEFINE(cuDeviceGetName, (char *name, int room, int d), snprintf(name, room, "Fake"), " %d", d)
DEFINE(cuDeviceTotalMem, (Word *bytes, int d), *bytes = 80ul << 30, " %d", d)
DEFINE(cuDevicePrimaryCtxRetain, (Word *context, int d), *context = 0xc0, " %d", d)
DEFINE(cuDevicePrimaryCtxRelease, (int d), , " %d", d)
DEFINE(cuCtxPopCurrent, (Word *context), *context = 0xc0, "")
DEFINE(cuCtxSynchronize, (void), , "")
DEFINE(cuMemAlloc, (Word *address, Word n), if (n >> 40) return 2; *address = 0x7f00000000, " %lu", n)
DEFINE(cuMemHostAlloc, (Word *address, Word n, unsigned f), *address = 0x7e00000000, " %lu %u", n, f)
DEFINE(cuMemsetD8Async, (Word to, uint8_t b, Word n, Word s), , " %lx %u %lu %lx", to, b, n, s)
DEFINE(cuStreamCreate, (Word *stream, unsigned flags), *stream = 0x50, " %u", flags)
DEFINE(cuStreamWaitEvent, (Word s, Word e, unsigned flags), , " %lx %lx %u", s, e, flags)
DEFINE(cuEventCreate, (Word *event, unsigned flags), *event = 0xe0, " %u", flags)
DEFINE(cuEventRecord, (Word e, Word s), , " %lx %lx", e, s)
DEFINE(cuEventElapsedTime, (float *ms, Word from, Word to), *ms = 250, " %lx %lx", from, to)
DEFINE(cuModuleGetFunction, (Word *f, Word m, const char *name), *f = 0xf0, " %lx %s", m, name)
DEFINE(cuLaunchKernel,
       (Word f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
        unsigned shared, Word s, Word **arguments, void **extra), ,
       " %lx %u,%u,%u %u,%u,%u %u %lx %lx,%lx %d", f, gx, gy, gz, bx, by, bz, shared, s,
       *arguments[0], *arguments[1], extra != NULL)

typedef struct {
  Word function;
  unsigned gx, gy, gz, bx, by, bz, shared;
  Word **arguments, extra, kernel, context;
} KernelNode;
static Word next_node = 0xd0;

DEFINE(cuGraphCreate, (Word *graph, unsigned flags), *graph = 0xb0, " %u", flags)
DEFINE(cuGraphAddKernelNode, (Word *node, Word g, const Word *before, Word n, const KernelNode *k),
       *node = next_node++, " %lx %lu:%lx %lx %u,%u,%u %u,%u,%u %u %lx,%lx %lx", g, n,
       n ? *before : 0, k->function, k->gx, k->gy, k->gz, k->bx, k->by, k->bz, k->shared,
       *k->arguments[0], *k->arguments[1], k->extra | k->kernel | k->context)
DEFINE(cuGraphInstantiateWithFlags, (Word *made, Word g, Word f), *made = 0xb1, " %lx %lu", g, f)
DEFINE(cuGraphLaunch, (Word graph, Word s), , " %lx %lx", graph, s)
ON_HANDLE(cuGraphDestroy)
ON_HANDLE(cuGraphExecDestroy)
ON_HANDLE(cuCtxPushCurrent)
ON_HANDLE(cuMemFree)
ON_HANDLE(cuMemFreeHost)
ON_HANDLE(cuStreamDestroy)
ON_HANDLE(cuStreamSynchronize)
ON_HANDLE(cuEventDestroy)
ON_HANDLE(cuEventSynchronize)
ON_HANDLE(cuModuleUnload)
COPY(cuMemcpyHtoDAsync)
COPY(cuMemcpyDtoHAsync)
COPY(cuMemcpyDtoDAsync)

/* Not ready the first time, and done after that. */
static int cuEventQuery(Word event) {
  static int asked;
  return asked++ ? 0 : 600;
}

/* Options 5 and 6 are the error log and its size. */
static int cuModuleLoadDataEx(Word *module, const char *image, unsigned count, int *options,
                              void **values) {
  if (count != 2 || options[0] != 5 || options[1] != 6) return 1;
  *module = 0xa0;
  if (!strcmp(image, "good")) return 0;
  snprintf(values[0], (unsigned)(Word)values[1], "cannot read %s", image);
  return 218;
}

/* Attributes 75 and 76 are the compute capability. GPU n is sm_$FAKE_SM_n. */
static int cuDeviceGetAttribute(int *value, int attribute, int device) {
  const char *given = getenv(device ? "FAKE_SM_1" : "FAKE_SM_0");
  int sm = given ? atoi(given) : 90;
  *value = attribute == 75 ? sm / 10 : sm % 10;
  return attribute != 75 && attribute != 76;
}

int cuDriverGetVersion(int *version) {
  const char *given = getenv("FAKE_DRIVER");
  return *version = given ? atoi(given) : 13000, 0;
}

int cuGetProcAddress_v2(const char *symbol, void **function, int version, Word flags, int *status) {
  int own;
  cuDriverGetVersion(&own);
  *function = NULL;
  if (status) *status = 0;
  if (version > own) return 1; /* As NVIDIA documents: CUDA_ERROR_INVALID_VALUE. */
#define OFFER(name) if (!strcmp(symbol, #name)) *function = (void *)name;
  OFFER(cuDeviceGetAttribute)
  if (!strcmp(symbol, "cuGetProcAddress")) *function = (void *)cuGetProcAddress_v2;
  OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuDeviceGetCount) OFFER(cuDeviceGet)
  OFFER(cuDeviceGetName) OFFER(cuDeviceTotalMem) OFFER(cuDevicePrimaryCtxRetain)
  OFFER(cuDevicePrimaryCtxRelease) OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent)
  OFFER(cuCtxSynchronize) OFFER(cuMemAlloc) OFFER(cuMemFree) OFFER(cuMemHostAlloc)
  OFFER(cuMemFreeHost) OFFER(cuMemcpyHtoDAsync) OFFER(cuMemcpyDtoHAsync) OFFER(cuMemcpyDtoDAsync)
  OFFER(cuMemsetD8Async) OFFER(cuStreamCreate) OFFER(cuStreamDestroy) OFFER(cuStreamSynchronize)
  OFFER(cuStreamWaitEvent) OFFER(cuEventCreate) OFFER(cuEventRecord) OFFER(cuEventDestroy)
  OFFER(cuEventQuery) OFFER(cuEventSynchronize) OFFER(cuEventElapsedTime)
  OFFER(cuModuleLoadDataEx) OFFER(cuModuleGetFunction) OFFER(cuModuleUnload) OFFER(cuLaunchKernel)
  OFFER(cuGraphCreate) OFFER(cuGraphAddKernelNode) OFFER(cuGraphInstantiateWithFlags)
  OFFER(cuGraphLaunch) OFFER(cuGraphDestroy) OFFER(cuGraphExecDestroy)
  return 0;
}
