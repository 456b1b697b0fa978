/* The C ABI between stream-executor (the host) and a plugin.
 *
 * Growth. A struct that opens with `struct_size` only ever gains fields at its end. Set
 * `struct_size` with SE_SIZE; a reader takes the fields past it as zero. Arrays of such structs
 * are arrays of pointers.
 *
 * Ownership. Nothing allocated on one side is freed on the other. A pointer passed to a function,
 * or put into a sink, is borrowed until that call returns. An object (a struct with `self` and
 * `release`) lives until the host calls `release`, once, after all that was made from it.
 * A plugin's library is never unloaded.
 *
 * Failure. A function that returns anything but SE_OK first puts one se_error into `errors`.
 * No function unwinds, prints, exits or aborts.
 *
 * Threads. Any function may be called from any thread, at the same time as any other, except that
 * a plan's launches never overlap on the device.
 */
#ifndef STREAM_EXECUTOR_H
#define STREAM_EXECUTOR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SE_ABI_MAJOR 1
#define SE_ABI_MINOR 0

/* The size of `type` up to the end of its field `last`. */
#define SE_SIZE(type, last) (offsetof(type, last) + sizeof(((type *)0)->last))

/* Every allocation, and so every workspace and packed constant, is aligned to this many bytes. */
#define SE_ALIGNMENT 256
/* The most pointers that one launch carries. */
#define SE_MAX_ARGUMENTS 24
/* The size of what names a group of replicas. */
#define SE_GROUP_ID_BYTES 128

typedef int32_t se_status;
enum {
  SE_OK = 0,
  SE_FAILED = 1,             /* the device or a vendor library failed */
  SE_UNSUPPORTED = 2,        /* a valid request that this plugin does not serve */
  SE_UNSUPPORTED_LAYOUT = 3, /* would be served if se_error.operand were dense and aligned */
  SE_ABSENT = 4,             /* this machine has no such hardware */
  SE_UNAVAILABLE = 5,        /* something that the hardware needs is missing or broken */
  SE_OUT_OF_MEMORY = 6,
  SE_PANICKED = 7,           /* a bug in the plugin */
  SE_TIMEOUT = 8,            /* another replica did not take part in time */
  SE_DEVICE_LOST = 9         /* the device has failed for good */
};

enum {
  SE_F16, SE_BF16, SE_F32, SE_F64, SE_C64, SE_C128, SE_I32, SE_I64, SE_U8,
  SE_BOOL /* one byte, true unless 0 */, SE_I8, SE_I16, SE_U16, SE_U32, SE_U64
};
enum { SE_READ, SE_WRITE, SE_UPDATE /* written in part; the rest is kept */ };
enum { SE_INTEGER, SE_REAL, SE_TEXT, SE_INTEGERS };
enum { SE_DEVICE_MEMORY, SE_PINNED_MEMORY };
enum { SE_TO_DEVICE, SE_TO_HOST, SE_ON_DEVICE, SE_FROM_PEER /* another device of the platform */ };
enum { SE_SEVERITY_ERROR, SE_SEVERITY_WARNING, SE_SEVERITY_INFO };
enum { SE_LOG_ERROR = 1, SE_LOG_WARN, SE_LOG_INFO, SE_LOG_DEBUG, SE_LOG_TRACE };

/* Takes results from the callee. Each parameter of this type says what its items are. */
typedef struct se_sink {
  void *context;
  void (*put)(void *context, const void *item);
} se_sink;

typedef struct se_error {
  size_t struct_size;
  const char *message; /* the cause and the fix */
  const char *operand; /* with SE_UNSUPPORTED_LAYOUT */
  const char *library; /* these three describe a vendor's failure; else NULL and 0 */
  const char *call;
  int64_t vendor_status;
} se_error;

typedef struct se_operand {
  size_t struct_size;
  const char *name;
  int32_t dtype;
  int32_t access;
  size_t rank;
  const size_t *shape;
  const size_t *strides; /* in elements */
  size_t alignment;      /* in bytes, of the pointer at every launch */
  int32_t same_as;       /* the written operand that this one is the very same view of, or -1 */
  int32_t constant;      /* 1 if its values never change, so that the plan may pack it */
} se_operand;

typedef struct se_attribute {
  size_t struct_size;
  const char *name;
  int32_t type;
  int64_t integer; /* also booleans */
  double real;     /* set for SE_INTEGER too */
  const char *text;
  const int64_t *integers;
  size_t count;
} se_attribute;

/* One operation. Answer SE_UNSUPPORTED to an op, operand or attribute that you do not know. */
typedef struct se_descriptor {
  size_t struct_size;
  const char *op;
  const se_operand *const *operands;
  size_t operand_count;
  const se_attribute *const *attributes;
  size_t attribute_count;
} se_descriptor;

/* Does a plan's work. On a GPU it enqueues on `stream`, the vendor's own handle, with the device
 * current. On the CPU it is called in stream order and computes before it returns. */
typedef se_status (*se_run)(void *self, void *stream, void *const *arguments, size_t count,
                            se_sink errors);

/* A constant operand that the plan wants rearranged. The host launches `pack` once, with the
 * operand and `bytes` of memory, and from then on passes that memory in the operand's place. */
typedef struct se_packing {
  size_t struct_size;
  size_t operand;
  size_t bytes;
  const char *key; /* plans of one provider share a packed view when their keys are equal */
  void *self;      /* lives as long as the plan */
  se_run pack;
  /* Optional. It lets the host hold only a part of a large operand at a time. The plan sees the
   * operand as pieces, none of which spans more than `reach` bytes. `pack_part` takes two more
   * addresses than `pack`, and packs each piece that starts from the first of them up to the
   * second. Of the operand, only those pieces are in memory. The ranges come in ascending order. */
  size_t reach;
  se_run pack_part;
} se_packing;

typedef struct se_plan {
  size_t struct_size;
  void *self;
  void (*release)(void *self);
  /* Takes a pointer to each operand's first element, then the workspace. It does not compile,
   * load, allocate or wait. */
  se_run execute;
  size_t workspace_bytes;
  const se_packing *const *packings;
  size_t packing_count;
  int32_t needs_warm_up; /* 1 to have it launched once, on zeros, before any real launch */
  int32_t capturable;    /* 1 if `execute` only enqueues work that a graph can replay */
  int32_t irreproducible; /* 1 if the same inputs may give other bits at another launch */
  int32_t spreads_values; /* 1 if a NaN can reach results that do not depend on it, as with Winograd */
} se_plan;

typedef struct se_algorithm {
  size_t struct_size;
  const char *name;    /* it means the same for as long as se_library.version does */
  int32_t last_resort; /* 1 if it is not worth timing */
} se_algorithm;

/* One replica's place in a group. */
typedef struct se_membership {
  size_t struct_size;
  const uint8_t *id; /* SE_GROUP_ID_BYTES, as create_group gave them to one of the replicas */
  size_t rank;
  size_t size;
  double timeout_seconds; /* the longest that joining, or a collective, waits for the others */
} se_membership;

typedef struct se_library {
  size_t struct_size;
  void *self;
  void (*release)(void *self);
  /* Puts each se_algorithm, the most promising first. */
  se_status (*list_algorithms)(void *self, const se_descriptor *descriptor, se_sink algorithms,
                               se_sink errors);
  /* Puts one se_plan. */
  se_status (*create_plan)(void *self, const se_descriptor *descriptor, const char *algorithm,
                           se_sink plan, se_sink errors);

  /* Changes whenever the best algorithm may, as with the driver or a vendor's library. Without it,
   * no choice is kept on disk. */
  const char *version;

  /* The next four are for collectives, and otherwise NULL. As it is opened, a library is a group
   * of one. The launches of all plans of one group never overlap on the device. */

  /* Writes the SE_GROUP_ID_BYTES that name a new group. */
  se_status (*create_group)(void *self, uint8_t *id, se_sink errors);
  /* Puts one se_library, whose plans work with those of the group's other replicas. It does not
   * wait for them, so that it can be aborted; create_plan may. */
  se_status (*join)(void *self, const se_membership *membership, se_sink library, se_sink errors);
  /* Fails once a collective may have ended without its result. It does not block. */
  se_status (*check_group)(void *self, se_sink errors);
  /* Makes this replica's collectives end soon, and fail from then on. It does not block. */
  se_status (*abort_group)(void *self, se_sink errors);

  /* Not 0 if the library takes a product with any map after it. The attribute "epilogue" is then
   * the map's expression, in which "result" is an element of the dense "out", and "epilogue_shape"
   * is its shape. Its other inputs are the last operands, named "inputs.NAME". */
  int32_t takes_epilogues;
  /* Not 0 if list_algorithms may be offered the op "bundle": several ops in a row, of which the
   * first is this library's. It lists none to decline. docs/plugins.md has the fields. */
  int32_t takes_bundles;
} se_library;

typedef struct se_factory {
  size_t struct_size;
  void *self;
  void (*release)(void *self);
  const char *platform;
  const char *kind;
  const char *provider;
  /* Says, without opening a device, whether what the library needs is installed. May be NULL. */
  se_status (*probe)(void *self, se_sink errors);
  /* Puts one se_library for the platform's device `ordinal`. */
  se_status (*open)(void *self, size_t ordinal, se_sink library, se_sink errors);
} se_factory;

/* Memory, streams and events are opaque handles. Work on one stream runs in order. */
typedef struct se_device {
  size_t struct_size;
  void *self;
  void (*release)(void *self);

  se_status (*allocate)(void *self, int32_t space, size_t bytes, void **memory, void **address,
                        se_sink errors);
  void (*release_memory)(void *memory);

  se_status (*create_stream)(void *self, void **stream, se_sink errors);
  void (*release_stream)(void *stream);
  se_status (*copy)(void *stream, int32_t direction, void *to, const void *from, size_t bytes,
                    se_sink errors);
  se_status (*zero)(void *stream, void *to, size_t bytes, se_sink errors);
  /* Has `run` called, now or in stream order, as se_run describes. */
  se_status (*launch)(void *stream, se_run run, void *self, void *const *arguments, size_t count,
                      se_sink errors);
  /* Has `function` called on the host in stream order, at most once. */
  se_status (*call_host)(void *stream, void (*function)(void *), void *data, se_sink errors);
  se_status (*record)(void *stream, void *event, se_sink errors);
  /* Later work waits for what the event, of any device of the platform, has recorded by now. */
  se_status (*wait)(void *stream, void *event, se_sink errors);
  /* On return, failure included, nothing enqueued before the call will touch memory again. */
  se_status (*synchronize)(void *stream, se_sink errors);

  se_status (*create_event)(void *self, int32_t timed, void **event, se_sink errors);
  void (*release_event)(void *event);
  se_status (*query_event)(void *event, int32_t *done, se_sink errors);
  se_status (*synchronize_event)(void *event, se_sink errors);
  se_status (*elapsed)(void *start, void *end, double *seconds, se_sink errors);

  /* Graphs; NULL if there are none. From begin_capture to end_capture, on one thread, launches of
   * capturable plans and copies on the device are not run but noted. Other streams take part by
   * waiting for an event of this one, and it waits for theirs before the end. */
  se_status (*begin_capture)(void *stream, se_sink errors);
  /* Ends the capture, whatever became of it, and puts one se_plan that takes no arguments and
   * replays the work. After a failure the host only releases the streams and events that took part. */
  se_status (*end_capture)(void *stream, se_sink plan, se_sink errors);

  /* The vendor's own streams; NULL if there are none. Releasing an adopted one does not destroy it. */
  se_status (*adopt_stream)(void *self, void *native, void **stream, se_sink errors);
  se_status (*native_stream)(void *stream, void **native, se_sink errors);
} se_device;

typedef struct se_device_info {
  size_t struct_size;
  const char *name;
  const char *target;  /* as in gfx90a or sm_90 */
  const char *problem; /* why it cannot be used, and the fix; NULL if it can */
  uint64_t memory_bytes;
  int32_t integrated;
  int32_t dlpack_type; /* its DLDeviceType, or 0 */
} se_device_info;

typedef struct se_gpu_report {
  size_t struct_size;
  const char *target;
  const char *effective_target; /* after any override */
  int32_t ordinal;              /* -1 if the runtime will not list it */
  int32_t usable;
} se_gpu_report;

typedef struct se_library_report {
  size_t struct_size;
  const char *name;
  const char *path;
  const char *version;
} se_library_report;

typedef struct se_finding {
  size_t struct_size;
  const char *code;
  const char *message; /* the cause, with its evidence */
  const char *fix;
  int32_t severity;
} se_finding;

typedef struct se_examination {
  size_t struct_size;
  const char *root;  /* a copy of a machine's files, or NULL for this machine */
  se_sink gpus;      /* takes se_gpu_report */
  se_sink libraries; /* takes se_library_report */
  se_sink findings;  /* takes se_finding */
  se_sink checked;   /* takes strings that say what was looked at */
} se_examination;

typedef struct se_platform {
  size_t struct_size;
  void *self;
  void (*release)(void *self);
  const char *name;
  int32_t priority; /* `auto` tries the highest first, and never a negative one */
  /* Puts an se_device_info for each device, by ordinal. */
  se_status (*list_devices)(void *self, se_sink devices, se_sink errors);
  /* Puts one se_device. SE_ABSENT means that there is no such ordinal. */
  se_status (*open)(void *self, size_t ordinal, se_sink device, se_sink errors);
  /* Examines files and variables. It loads no vendor library, and changes nothing. May be NULL. */
  se_status (*diagnose)(void *self, const se_examination *examination, se_sink errors);
  /* Copies what `diagnose` reads below `root` into `folder`, with no personal details. May be NULL. */
  se_status (*capture)(void *self, const char *root, const char *folder, se_sink errors);
} se_platform;

typedef struct se_host {
  size_t struct_size;
  uint32_t abi_major;
  uint32_t abi_minor;
  se_sink platforms; /* takes se_platform */
  se_sink factories; /* takes se_factory */
  /* These two may be kept, and called at any time. */
  int32_t (*log_enabled)(int32_t level);
  void (*log)(int32_t level, const char *message);
} se_host;

typedef struct se_plugin {
  size_t struct_size;
  uint32_t abi_major; /* these first three fields are the same in every major version */
  uint32_t abi_minor;
  const char *name;
  void *self;
  /* Puts the plugin's platforms and factories. It is called once for each registry, and should
   * touch no hardware. If it fails, the host releases what was put. */
  se_status (*register_entries)(void *self, const se_host *host, se_sink errors);
} se_plugin;

/* The one symbol that a library exports: its plugins by index, then NULL. */
const se_plugin *stream_executor_plugin(size_t index);

static inline se_status se_fail(se_sink errors, se_status status, const char *message) {
  se_error error = {SE_SIZE(se_error, vendor_status), message, NULL, NULL, NULL, 0};
  errors.put(errors.context, &error);
  return status;
}

#ifdef __cplusplus
}
#endif

#endif
