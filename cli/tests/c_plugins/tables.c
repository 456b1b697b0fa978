/* The platform `skewed`, as built against another minor version of the header.
 *
 * With NEWER=0, each table ends early, and poison lies where the host's later fields would be.
 * With NEWER=1, each is whole, and goes on with fields that the host does not know.
 */
#include <stdlib.h>
#include <string.h>

#include <stream_executor.h>

/* As a pointer it faults, as a flag it is set, and as a size it is too large. There is enough of it
 * to wreck a host that copies all of a newer table. */
enum { POISON = 0xA5, EXTRA = 4096 };

typedef struct room {
  _Alignas(max_align_t) unsigned char bytes[2 * EXTRA];
} room;

static const void *skew(room *to, const void *table, size_t whole, size_t older) {
  size_t size = NEWER ? whole + EXTRA : older;
  memset(to, POISON, sizeof *to);
  memcpy(to, table, NEWER ? whole : older);
  memcpy(to, &size, sizeof size);
  return to;
}

/* A table whose older form ends with the field `last`. */
#define TABLE(to, type, last, ...) skew(to, &(type){__VA_ARGS__}, sizeof(type), SE_SIZE(type, last))
#define PUT(sink, ...) (sink).put((sink).context, TABLE(&(room){{0}}, __VA_ARGS__))

/* The op `add` has the operands `x`, `k` and `out`. It writes x + k, with k packed as ten times
 * itself, and then the number of the launch. */
static se_status pack(void *self, void *stream, void *const *arguments, size_t count, se_sink e) {
  *(float *)arguments[1] = 10 * *(float *)arguments[0];
  return SE_OK;
}

static se_status add(void *self, void *stream, void *const *arguments, size_t count, se_sink e) {
  float *launches = self, *x = arguments[0], *k = arguments[1], *out = arguments[2];
  out[0] = *x + *k;
  out[1] = ++*launches;
  return SE_OK;
}

static se_status list_algorithms(void *self, const se_descriptor *d, se_sink to, se_sink errors) {
  PUT(to, se_algorithm, name, .name = "only");
  return SE_OK;
}

static se_status create_plan(void *self, const se_descriptor *descriptor, const char *algorithm,
                             se_sink to, se_sink errors) {
  if (strcmp(descriptor->op, "add") != 0) {
    PUT(errors, se_error, message, .message = "no such op", .library = "skewBLAS", .call = "plan",
        .vendor_status = 7);
    return SE_FAILED;
  }
  room space;
  const se_packing *packing =
      TABLE(&space, se_packing, pack, .operand = 1, .bytes = 4, .key = "tenfold", .pack = pack);
  PUT(to, se_plan, packing_count, .self = calloc(1, sizeof(float)), .release = free, .execute = add,
      .packings = &packing, .packing_count = 1, .needs_warm_up = 1, .irreproducible = 1);
  return SE_OK;
}

static se_status open_library(void *self, size_t ordinal, se_sink to, se_sink errors) {
  PUT(to, se_library, create_plan, .list_algorithms = list_algorithms, .create_plan = create_plan,
      .version = "2");
  return SE_OK;
}

/* A device in the host's memory that works at once, so its streams and events have no state. */
static se_status allocate(void *self, int32_t space, size_t bytes, void **memory, void **address,
                          se_sink errors) {
  size_t rounded = (bytes / SE_ALIGNMENT + 1) * SE_ALIGNMENT;
  *memory = *address = aligned_alloc(SE_ALIGNMENT, rounded);
  if (!*memory) return se_fail(errors, SE_OUT_OF_MEMORY, "the system refused");
  memset(*memory, 0, rounded);
  return SE_OK;
}

static se_status create_stream(void *self, void **stream, se_sink errors) { return SE_OK; }
static se_status create_event(void *self, int32_t timed, void **event, se_sink e) { return SE_OK; }
static se_status order(void *stream, void *event, se_sink errors) { return SE_OK; }
static se_status synchronize(void *stream_or_event, se_sink errors) { return SE_OK; }

static se_status copy(void *stream, int32_t way, void *to, const void *from, size_t n, se_sink e) {
  memcpy(to, from, n);
  return SE_OK;
}

static se_status zero(void *stream, void *to, size_t bytes, se_sink errors) {
  memset(to, 0, bytes);
  return SE_OK;
}

static se_status launch(void *stream, se_run run, void *self, void *const *arguments, size_t count,
                        se_sink errors) {
  return run(self, NULL, arguments, count, errors);
}

static se_status call_host(void *stream, void (*function)(void *), void *data, se_sink errors) {
  function(data);
  return SE_OK;
}

static se_status query_event(void *event, int32_t *done, se_sink errors) {
  *done = 1;
  return SE_OK;
}

static se_status elapsed(void *start, void *end, double *seconds, se_sink errors) {
  *seconds = 2;
  return SE_OK;
}

static se_status open_device(void *self, size_t ordinal, se_sink to, se_sink errors) {
  if (ordinal != 0) return se_fail(errors, SE_ABSENT, "there is only one device");
  PUT(to, se_device, synchronize_event, .allocate = allocate, .release_memory = free,
      .create_stream = create_stream, .copy = copy, .zero = zero, .launch = launch,
      .call_host = call_host, .record = order, .wait = order, .synchronize = synchronize,
      .create_event = create_event, .query_event = query_event, .synchronize_event = synchronize,
      .elapsed = elapsed);
  return SE_OK;
}

static se_status list_devices(void *self, se_sink to, se_sink errors) {
  PUT(to, se_device_info, memory_bytes, .name = "Skewed", .target = "skew", .memory_bytes = 1 << 30,
      .integrated = 1);
  return SE_OK;
}

static se_status diagnose(void *self, const se_examination *to, se_sink errors) {
  PUT(to->gpus, se_gpu_report, ordinal, .target = "skew", .effective_target = "skew", .usable = 1);
  PUT(to->libraries, se_library_report, path, .name = "skewBLAS", .path = "/lib", .version = "2");
  PUT(to->findings, se_finding, fix, .code = "skew", .message = "it is skewed", .fix = "none",
      .severity = SE_SEVERITY_WARNING);
  return SE_OK;
}

static se_status capture(void *self, const char *root, const char *folder, se_sink errors) {
  return se_fail(errors, SE_FAILED, "nothing to capture");
}

/* se_packing, se_factory and se_plugin need their last field, so they can be no shorter yet. */
static se_status register_entries(void *self, const se_host *host, se_sink errors) {
  PUT(host->platforms, se_platform, diagnose, .name = "skewed", .priority = -1,
      .list_devices = list_devices, .open = open_device, .diagnose = diagnose, .capture = capture);
  PUT(host->factories, se_factory, open, .platform = "skewed", .kind = "sums", .provider = "skewed",
      .open = open_library);
  return SE_OK;
}

const se_plugin *stream_executor_plugin(size_t index) {
  static room space;
  if (index != 0) return NULL;
  return TABLE(&space, se_plugin, register_entries, .abi_major = SE_ABI_MAJOR,
               .abi_minor = NEWER ? SE_ABI_MINOR + 1 : 0, .name = "skewed",
               .register_entries = register_entries);
}
