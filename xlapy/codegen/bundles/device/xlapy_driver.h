/* The functions through which a bundle reaches a device. A vendor fills in one table of them.
 *
 * A function that gives an int gives 0 or one of the errors below. Before it gives an error, it
 * writes the reason to the message that `open` was given, and releases whatever it had made.
 *
 * One thread at a time uses an open device, though not always the same thread. No size or count of
 * tasks is 0. Nothing is destroyed while queued work needs it.
 */
#ifndef XLAPY_DRIVER_H
#define XLAPY_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#define XLAPY_DRIVER_VERSION 1
/* The bytes in a message, with its final null. */
#define XLAPY_DRIVER_MESSAGE_SIZE 4096

enum { XLAPY_DRIVER_FAILED = 1, XLAPY_DRIVER_OUT_OF_MEMORY = 2 };

/* A block of device memory. Only its driver looks inside. */
typedef union {
  void *pointer;
  uint64_t address;
} xlapy_memory;

typedef struct {
  xlapy_memory memory;
  size_t offset;
} xlapy_place;

/* What the backend's compiler rendered. It lasts only until `load` returns. */
typedef struct {
  /* Source text or a binary. A null follows it, which `size` does not count. */
  const char *image;
  size_t size;
  /* For the driver's compiler. */
  const char *options;
  const char *const *kernels;
  size_t kernel_count;
} xlapy_code;

/* It lasts only until `launch` returns. */
typedef struct {
  /* A position in the module's `kernels`. */
  size_t kernel;
  uint32_t tasks, threads;
  const xlapy_place *arguments;
  size_t argument_count;
} xlapy_launch;

typedef struct {
  /* The version that the table was written for. Give it as a number. */
  int version;

  /* Opens a device and one queue. `name` is the user's choice, or "" for the default. `message`
   * lasts until `close`. */
  int (*open)(const char *name, char *message, void **device);
  void (*close)(void *device);

  /* A block must be aligned as the backend's Python driver aligns its own. */
  int (*allocate)(void *device, size_t size, xlapy_memory *memory);
  void (*deallocate)(void *device, xlapy_memory memory);

  int (*load)(void *device, const xlapy_code *code, void **module);
  void (*unload)(void *device, void *module);

  /* These join the queue, and run in order. The host's memory is theirs until `wait` returns. */
  int (*copy_in)(void *device, xlapy_place to, const void *from, size_t size);
  int (*copy_out)(void *device, void *to, xlapy_place from, size_t size);
  int (*copy_within)(void *device, xlapy_place to, xlapy_place from, size_t size);
  int (*launch)(void *device, void *module, const xlapy_launch *launch);
  /* Returns when the queue is idle, even if it has a fault to report. */
  int (*wait)(void *device);

  /* Optional, all four or none: recordings, such as CUDA graphs. Between the first two, `launch`
   * adds to the recording and runs nothing. `end_recording` follows a failed launch too. */
  int (*begin_recording)(void *device);
  int (*end_recording)(void *device, void **recording);
  int (*replay)(void *device, void *recording);
  void (*destroy_recording)(void *device, void *recording);
} xlapy_driver;

/* For a bundle's configuration. A null member chooses what the bundle was made for. */
typedef struct {
  const xlapy_driver *driver;
  /* What the driver's `open` is given. */
  const char *name;
} xlapy_device;

#endif
