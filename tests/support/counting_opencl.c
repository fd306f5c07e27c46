/* Lies between a bundle and the real OpenCL loader, by the linker's --wrap. It counts the objects
 * that are alive, and makes one call fail. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

int calls_until_failure, live_objects;

#define CREATES(type, name, parameters, arguments)  \
  type __real_##name parameters;                    \
  type __wrap_##name parameters {                   \
    *error = CL_MEM_OBJECT_ALLOCATION_FAILURE;      \
    if (!--calls_until_failure) return NULL;        \
    ++live_objects;                                 \
    return __real_##name arguments;                 \
  }
#define CALLS(name, made, parameters, arguments)            \
  cl_int __real_##name parameters;                          \
  cl_int __wrap_##name parameters {                         \
    if (!--calls_until_failure) return CL_OUT_OF_RESOURCES; \
    live_objects += made;                                   \
    return __real_##name arguments;                         \
  }
#define RELEASES(name)                 \
  cl_int __real_##name(void *object);  \
  cl_int __wrap_##name(void *object) { \
    --live_objects;                    \
    return __real_##name(object);      \
  }
#define EVENTS cl_uint n, const cl_event *after, cl_event *event

CREATES(cl_context, clCreateContext, (void *a, cl_uint b, void *c, void *d, void *e, cl_int *error),
        (a, b, c, d, e, error))
CREATES(cl_command_queue, clCreateCommandQueue, (void *a, void *b, cl_bitfield c, cl_int *error),
        (a, b, c, error))
CREATES(cl_mem, clCreateBuffer, (void *a, cl_bitfield b, size_t c, void *d, cl_int *error),
        (a, b, c, d, error))
CREATES(cl_program, clCreateProgramWithSource, (void *a, cl_uint b, void *c, void *d, cl_int *error),
        (a, b, c, d, error))
CREATES(cl_kernel, clCreateKernel, (void *a, void *b, cl_int *error), (a, b, error))
CALLS(clEnqueueWriteBuffer, 0, (void *a, void *b, cl_bool c, size_t d, size_t e, void *f, EVENTS),
      (a, b, c, d, e, f, n, after, event))
CALLS(clEnqueueReadBuffer, 0, (void *a, void *b, cl_bool c, size_t d, size_t e, void *f, EVENTS),
      (a, b, c, d, e, f, n, after, event))
CALLS(clEnqueueNDRangeKernel, 0, (void *a, void *b, cl_uint c, void *d, void *e, void *f, EVENTS),
      (a, b, c, d, e, f, n, after, event))
CALLS(clEnqueueMarkerWithWaitList, 1, (void *a, EVENTS), (a, n, after, event))
CALLS(clWaitForEvents, 0, (cl_uint a, void *b), (a, b))

/* Only the first buffer and its offset fail, since each failure costs a build of the kernels. */
cl_int __real_clSetKernelArg(void *kernel, cl_uint index, size_t size, void *value);
cl_int __wrap_clSetKernelArg(void *kernel, cl_uint index, size_t size, void *value) {
  if (index < 2 && !--calls_until_failure) return CL_OUT_OF_RESOURCES;
  return __real_clSetKernelArg(kernel, index, size, value);
}

RELEASES(clReleaseContext)
RELEASES(clReleaseCommandQueue)
RELEASES(clReleaseMemObject)
RELEASES(clReleaseProgram)
RELEASES(clReleaseKernel)
RELEASES(clReleaseEvent)
