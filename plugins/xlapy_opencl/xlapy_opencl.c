/* A bundle's driver table for OpenCL 1.2 or later. Link with -lOpenCL.
 *
 * A device's name is its kind, a part of its own or its platform's name, or its number among the
 * usable devices, which are in the order of their kinds. Of several names with commas between
 * them, all must fit. The default is the first.
 */
#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "xlapy_driver.h"

#if defined(CL_VERSION_2_1) || defined(_WIN32)
#define CAN_ASK_OF_SUBGROUPS 1
#elif defined(__ELF__)
#pragma weak clGetKernelSubGroupInfo
#define CAN_ASK_OF_SUBGROUPS clGetKernelSubGroupInfo
#endif
#if defined(CAN_ASK_OF_SUBGROUPS) && !defined(CL_VERSION_2_1)
/* OpenCL 2.1's, which an older loader lacks. */
#define CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE 0x2033
extern CL_API_ENTRY cl_int CL_API_CALL clGetKernelSubGroupInfo(cl_kernel, cl_device_id, cl_uint, size_t,
                                                               const void *, size_t, void *, size_t *);
#endif

/* As in the Python driver: how many threads a kernel's shuffles count on. */
enum { SUBGROUP_THREADS = 8 };
enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64, NAME_SIZE = 1024, KIND_COUNT = 3 };
static const char *const KINDS[KIND_COUNT] = {"gpu", "accelerator", "cpu"};

typedef struct {
  cl_device_id id;
  cl_context context;
  cl_command_queue queue;
  cl_ulong largest_allocation;
  char *message;
} Device;

/* A kernel keeps its program alive, so a module is just the kernels. */
typedef struct {
  size_t count;
  cl_kernel kernels[];
} Module;

/* `call` is a function's name, or the text of a call. */
static int check(const Device *device, cl_int error, const char *call) {
  if (error == CL_SUCCESS) return 0;
  snprintf(device->message, XLAPY_DRIVER_MESSAGE_SIZE, "OpenCL error %d in %.*s", (int)error,
           (int)strcspn(call, "("), call);
  return error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_OUT_OF_HOST_MEMORY
             ? XLAPY_DRIVER_OUT_OF_MEMORY
             : XLAPY_DRIVER_FAILED;
}

#define CHECK(call) check(device, call, #call)

static int out_of_host_memory(char *message) {
  strcpy(message, "the host is out of memory");
  return XLAPY_DRIVER_OUT_OF_MEMORY;
}

/* Whatever the case of its letters. */
static int contains(const char *text, const char *part) {
  for (;; ++text) {
    size_t at = 0;
    while (part[at] && tolower((unsigned char)text[at]) == tolower((unsigned char)part[at])) ++at;
    if (!part[at]) return 1;
    if (!*text) return 0;
  }
}

static int is_true(cl_device_id id, cl_device_info what) {
  cl_bool answer = CL_FALSE;
  clGetDeviceInfo(id, what, sizeof answer, &answer, NULL);
  return answer != CL_FALSE;
}

static int mentions(cl_device_id id, cl_device_info what, const char *part) {
  size_t size = 0;
  char *text;
  int found;
  clGetDeviceInfo(id, what, 0, NULL, &size);
  text = calloc(size + 1, 1);
  found = text && clGetDeviceInfo(id, what, size, text, NULL) == CL_SUCCESS && contains(text, part);
  free(text);
  return found;
}

/* A position in KINDS, or -1 if the device cannot build and run kernels. The rule is that of the
 * Python driver, so that a number means the same device in both. */
static int kind_of(cl_device_id id) {
  char version[NAME_SIZE] = "", profile[NAME_SIZE] = "";
  cl_device_fp_config floats = 0;
  cl_device_type type = 0;
  clGetDeviceInfo(id, CL_DEVICE_VERSION, sizeof version, version, NULL);
  clGetDeviceInfo(id, CL_DEVICE_PROFILE, sizeof profile, profile, NULL);
  clGetDeviceInfo(id, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
  clGetDeviceInfo(id, CL_DEVICE_TYPE, sizeof type, &type, NULL);
  if (!is_true(id, CL_DEVICE_AVAILABLE) || !is_true(id, CL_DEVICE_COMPILER_AVAILABLE) ||
      !is_true(id, CL_DEVICE_ENDIAN_LITTLE) || !(floats & CL_FP_ROUND_TO_NEAREST) ||
      strcmp(version, "OpenCL 1.2") < 0 ||
      (strcmp(profile, "FULL_PROFILE") && !mentions(id, CL_DEVICE_EXTENSIONS, "cles_khr_int64")))
    return -1;
  return type & CL_DEVICE_TYPE_GPU ? 0 : type & CL_DEVICE_TYPE_ACCELERATOR ? 1 : 2;
}

static int is_named(const char *name, cl_platform_id platform, cl_device_id id, int kind, long number) {
  char own[NAME_SIZE] = "", platforms[NAME_SIZE] = "";
  if (!name[strspn(name, "0123456789")]) return strtol(name, NULL, 10) == number;
  for (int each = 0; each < KIND_COUNT; ++each)
    if (contains(name, KINDS[each]) && contains(KINDS[each], name)) return each == kind;
  clGetDeviceInfo(id, CL_DEVICE_NAME, sizeof own, own, NULL);
  clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof platforms, platforms, NULL);
  return contains(own, name) || contains(platforms, name);
}

static int has_names(const char *names, cl_platform_id platform, cl_device_id id, int kind, long number) {
  for (;;) {
    const size_t length = strcspn(names, ",");
    char name[NAME_SIZE] = "";
    if (length >= sizeof name) return 0;
    memcpy(name, names, length);
    if (length && !is_named(name, platform, id, kind, number)) return 0;
    if (!names[length]) return 1;
    names += length + 1;
  }
}

static int find(Device *device, const char *name, cl_platform_id *platform) {
  cl_platform_id platforms[MOST_PLATFORMS];
  cl_uint platform_count;
  long seen = 0;
  /* With no driver, the loader gives an error and not an empty list. So does an empty platform. */
  if (clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count) != CL_SUCCESS) platform_count = 0;
  for (int kind = 0; kind < KIND_COUNT; ++kind)
    for (cl_uint p = 0; p < platform_count && p < MOST_PLATFORMS; ++p) {
      cl_device_id ids[MOST_DEVICES];
      cl_uint count;
      if (clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MOST_DEVICES, ids, &count) != CL_SUCCESS) continue;
      for (cl_uint d = 0; d < count && d < MOST_DEVICES; ++d)
        if (kind_of(ids[d]) == kind && has_names(name, platforms[p], ids[d], kind, seen++)) {
          *platform = platforms[p];
          device->id = ids[d];
          return 0;
        }
    }
  if (seen)
    snprintf(device->message, XLAPY_DRIVER_MESSAGE_SIZE, "none of the %ld OpenCL device(s) is '%.200s'",
             seen, name);
  else
    strcpy(device->message, "there is no OpenCL device: install its maker's driver, or PoCL");
  return XLAPY_DRIVER_FAILED;
}

static void opencl_close(void *opened) {
  Device *device = opened;
  if (device->queue) clReleaseCommandQueue(device->queue);
  if (device->context) clReleaseContext(device->context);
  free(device);
}

static int opencl_open(const char *name, char *message, void **opened) {
  Device *device = calloc(1, sizeof *device);
  cl_platform_id platform = NULL;
  cl_int error;
  int status;
  if ((*opened = device) == NULL) return out_of_host_memory(message);
  device->message = message;
  status = find(device, name, &platform);
  if (!status)
    status = CHECK(clGetDeviceInfo(device->id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof(cl_ulong),
                                   &device->largest_allocation, NULL));
  if (!status) {
    const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM, (cl_context_properties)platform, 0};
    device->context = clCreateContext(properties, 1, &device->id, NULL, NULL, &error);
    status = check(device, error, "clCreateContext");
  }
  if (!status) {
    /* With no properties, it runs its commands in order. */
    device->queue = clCreateCommandQueue(device->context, device->id, 0, &error);
    status = check(device, error, "clCreateCommandQueue");
  }
  if (status) opencl_close(device);
  return status;
}

static int opencl_allocate(void *opened, size_t size, xlapy_memory *memory) {
  const Device *device = opened;
  cl_int error;
  if (size > device->largest_allocation) {
    snprintf(device->message, XLAPY_DRIVER_MESSAGE_SIZE, "the device's largest is %llu bytes",
             (unsigned long long)device->largest_allocation);
    return XLAPY_DRIVER_OUT_OF_MEMORY;
  }
  memory->pointer = clCreateBuffer(device->context, CL_MEM_READ_WRITE, size, NULL, &error);
  return check(device, error, "clCreateBuffer");
}

static void opencl_deallocate(void *opened, xlapy_memory memory) {
  (void)opened;
  clReleaseMemObject(memory.pointer);
}

static void opencl_unload(void *opened, void *loaded) {
  Module *module = loaded;
  (void)opened;
  while (module->count) clReleaseKernel(module->kernels[--module->count]);
  free(module);
}

/* OpenCL gives a log whole or not at all. */
static void add_build_log(const Device *device, cl_program program) {
  const size_t used = strlen(device->message);
  size_t size = 0;
  char *log;
  clGetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  log = calloc(size + 1, 1);
  if (log && clGetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, size, log, NULL) == CL_SUCCESS)
    snprintf(device->message + used, XLAPY_DRIVER_MESSAGE_SIZE - used, ":\n%.3800s", log);
  free(log);
}

/* 0 if the loader cannot tell. */
static size_t subgroup_size(const Device *device, cl_kernel kernel, size_t threads) {
  size_t size = 0;
#ifdef CAN_ASK_OF_SUBGROUPS
  if (CAN_ASK_OF_SUBGROUPS)
    clGetKernelSubGroupInfo(kernel, device->id, CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE, sizeof threads,
                            &threads, sizeof size, &size, NULL);
#endif
  (void)device, (void)kernel, (void)threads;
  return size;
}

/* Only a built kernel tells these limits. Shuffles in too small a subgroup would give wrong values. */
static int check_limits(const Device *device, cl_kernel kernel, const char *name, int shuffles) {
  size_t threads[3] = {0}, most = 0, subgroup;
  int status = CHECK(clGetKernelWorkGroupInfo(kernel, device->id, CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
                                              sizeof threads, threads, NULL));
  if (!status)
    status = CHECK(clGetKernelWorkGroupInfo(kernel, device->id, CL_KERNEL_WORK_GROUP_SIZE, sizeof most,
                                            &most, NULL));
  if (status) return status;
  if (threads[0] > most) {
    snprintf(device->message, XLAPY_DRIVER_MESSAGE_SIZE,
             "%.200s has too many threads: make the bundle with opencl:work_group=%lu", name,
             (unsigned long)most);
    return XLAPY_DRIVER_FAILED;
  }
  if (!shuffles) return 0;
  subgroup = subgroup_size(device, kernel, threads[0]);
  if (subgroup >= threads[0] || (subgroup && subgroup % SUBGROUP_THREADS == 0)) return 0;
  snprintf(device->message, XLAPY_DRIVER_MESSAGE_SIZE,
           "%.200s has subgroups of %lu: make the bundle with opencl:subgroups=false", name,
           (unsigned long)subgroup);
  return XLAPY_DRIVER_FAILED;
}

static int opencl_load(void *opened, const xlapy_code *code, void **loaded) {
  const Device *device = opened;
  const char *source = code->image;
  const int shuffles = strstr(source, "sub_group_shuffle") != NULL;
  Module *module = calloc(1, sizeof *module + code->kernel_count * sizeof(cl_kernel));
  cl_program program;
  cl_int error;
  int status;
  if ((*loaded = module) == NULL) return out_of_host_memory(device->message);
  program = clCreateProgramWithSource(device->context, 1, &source, &code->size, &error);
  status = check(device, error, "clCreateProgramWithSource");
  if (!status && (status = CHECK(clBuildProgram(program, 1, &device->id, code->options, NULL, NULL))) != 0)
    add_build_log(device, program);
  while (!status && module->count < code->kernel_count) {
    const char *name = code->kernels[module->count];
    const cl_kernel kernel = clCreateKernel(program, name, &error);
    if ((status = check(device, error, "clCreateKernel")) != 0) break;
    module->kernels[module->count++] = kernel;
    status = check_limits(device, kernel, name, shuffles);
  }
  if (program) clReleaseProgram(program);
  if (status) opencl_unload(opened, module);
  return status;
}

static int opencl_copy_in(void *opened, xlapy_place to, const void *from, size_t size) {
  const Device *device = opened;
  return CHECK(clEnqueueWriteBuffer(device->queue, to.memory.pointer, CL_FALSE, to.offset, size, from, 0,
                                    NULL, NULL));
}

static int opencl_copy_out(void *opened, void *to, xlapy_place from, size_t size) {
  const Device *device = opened;
  return CHECK(clEnqueueReadBuffer(device->queue, from.memory.pointer, CL_FALSE, from.offset, size, to, 0,
                                   NULL, NULL));
}

static int opencl_copy_within(void *opened, xlapy_place to, xlapy_place from, size_t size) {
  const Device *device = opened;
  return CHECK(clEnqueueCopyBuffer(device->queue, from.memory.pointer, to.memory.pointer, from.offset,
                                   to.offset, size, 0, NULL, NULL));
}

/* A buffer has no address on the host, so a kernel takes each operand as a buffer and an offset. */
static int opencl_launch(void *opened, void *loaded, const xlapy_launch *launch) {
  const Device *device = opened;
  const cl_kernel kernel = ((const Module *)loaded)->kernels[launch->kernel];
  const size_t local = launch->threads, global = launch->tasks * local;
  int status = 0;
  for (cl_uint at = 0; !status && at < launch->argument_count; ++at) {
    const cl_mem buffer = launch->arguments[at].memory.pointer;
    const cl_ulong offset = launch->arguments[at].offset;
    status = CHECK(clSetKernelArg(kernel, 2 * at, sizeof buffer, &buffer));
    if (!status) status = CHECK(clSetKernelArg(kernel, 2 * at + 1, sizeof offset, &offset));
  }
  if (status) return status;
  return CHECK(clEnqueueNDRangeKernel(device->queue, kernel, 1, NULL, &global, &local, 0, NULL, NULL));
}

/* clFinish has no error for a command that failed, and a wait for an event has one. */
static int opencl_wait(void *opened) {
  const Device *device = opened;
  cl_event marker;
  int status = CHECK(clEnqueueMarkerWithWaitList(device->queue, 0, NULL, &marker));
  if (!status) {
    status = CHECK(clWaitForEvents(1, &marker));
    clReleaseEvent(marker);
  }
  if (status) clFinish(device->queue);
  return status;
}

const xlapy_driver xlapy_opencl_driver = {
    .version = 1,
    .open = opencl_open,
    .close = opencl_close,
    .allocate = opencl_allocate,
    .deallocate = opencl_deallocate,
    .load = opencl_load,
    .unload = opencl_unload,
    .copy_in = opencl_copy_in,
    .copy_out = opencl_copy_out,
    .copy_within = opencl_copy_within,
    .launch = opencl_launch,
    .wait = opencl_wait,
};
