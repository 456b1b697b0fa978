/* Adds the BLAS provider `example-c` to the CPU platform: a plain matrix product in f32.
 *
 *   cc -shared -fPIC -O2 -I executor/abi/include examples/c-plugin/example.c -lm -o example.so
 *   stream-executor check --plugin example.so --device cpu --provider blas=example-c
 *
 * Each table names its fields, and takes its size from the last one that it sets. So this file
 * compiles unchanged against a later header, and its binary runs in a later host.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <stream_executor.h>

enum { MAX_RANK = 8 };
enum { A, B, C, BIAS, OUT, ROLES };
static const char *const roles[] = {"a", "b", "c", "bias", "out", NULL};
enum { RELU, GELU, GELU_TANH, SILU, IDENTITY };
static const char *const activations[] = {"relu", "gelu", "gelu_tanh", "silu", NULL};

/* A plan for out = activation(alpha * a @ b + beta * c + bias). Axes count from the last, so 0 is
 * the columns and 1 the rows. An axis that an operand lacks or broadcasts has the stride 0. */
typedef struct gemm {
  size_t argument[ROLES], strides[ROLES][MAX_RANK];
  size_t rank, shape[MAX_RANK], elements, depth;
  int has[ROLES], activation;
  double alpha, beta;
} gemm;

static double activate(int activation, double x) {
  switch (activation) {
    case RELU: return x < 0 ? 0 : x;
    case GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    case GELU_TANH: return x / 2 * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)));
    case SILU: return x / (1 + exp(-x));
    default: return x;
  }
}

/* On the CPU, this is called in stream order and computes before it returns. */
static se_status execute(void *self, void *stream, void *const *arguments, size_t count,
                         se_sink errors) {
  const gemm *g = self;
  for (size_t element = 0; element < g->elements; element++) {
    /* This element of `out`, `c` and `bias`, its row of `a`, and its column of `b`. */
    float *at[ROLES];
    for (int role = 0; role < ROLES; role++) {
      at[role] = arguments[g->argument[role]];
      for (size_t axis = 0, rest = element; axis < g->rank; rest /= g->shape[axis++]) {
        int is_summed = (role == A && axis == 0) || (role == B && axis == 1);
        if (!is_summed) at[role] += rest % g->shape[axis] * g->strides[role][axis];
      }
    }
    double sum = 0;
    for (size_t k = 0; k < g->depth; k++) {
      sum += (double)at[A][k * g->strides[A][0]] * at[B][k * g->strides[B][1]];
    }
    sum *= g->alpha;
    if (g->has[C] && g->beta != 0) sum += g->beta * *at[C]; /* else it may hold NaN */
    if (g->has[BIAS]) sum += *at[BIAS];
    *at[OUT] = (float)activate(g->activation, sum);
  }
  return SE_OK;
}

static int find(const char *const *names, const char *name) {
  for (int i = 0; names[i]; i++) {
    if (strcmp(names[i], name) == 0) return i;
  }
  return -1;
}

/* Copies the borrowed descriptor into `g`, or says why it is not served. The host has checked that
 * the shapes fit. What a later host adds may change the result, so nothing unknown is ignored. */
static const char *parse(const se_descriptor *descriptor, gemm *g) {
  *g = (gemm){.elements = 1, .activation = IDENTITY, .alpha = 1, .beta = 1};
  if (strcmp(descriptor->op, "gemm") != 0) return "example-c has only the op gemm";

  for (size_t i = 0; i < descriptor->operand_count; i++) {
    const se_operand *x = descriptor->operands[i];
    int role = find(roles, x->name);
    if (role < 0) return "example-c does not know one of the operands";
    if (x->dtype != SE_F32) return "example-c computes only in f32";
    if (x->rank > MAX_RANK) return "example-c takes at most 8 axes";
    g->has[role] = 1;
    g->argument[role] = i;
    for (size_t axis = 0; axis < x->rank; axis++) {
      size_t size = x->shape[x->rank - 1 - axis];
      g->strides[role][axis] = size == 1 ? 0 : x->strides[x->rank - 1 - axis];
      if (role == OUT) g->elements *= g->shape[axis] = size;
    }
    if (role == OUT) g->rank = x->rank;
    if (role == A) g->depth = x->shape[x->rank - 1];
  }

  for (size_t i = 0; i < descriptor->attribute_count; i++) {
    const se_attribute *x = descriptor->attributes[i];
    if (strcmp(x->name, "alpha") == 0) {
      g->alpha = x->real;
    } else if (strcmp(x->name, "beta") == 0) {
      g->beta = x->real;
    } else if (strcmp(x->name, "activation") == 0) {
      g->activation = find(activations, x->text);
      if (g->activation < 0) return "example-c does not know the activation";
    } else if (strcmp(x->name, "precision") != 0) { /* full precision satisfies any */
      return "example-c does not know one of the attributes";
    }
  }
  return NULL;
}

static se_status list_algorithms(void *self, const se_descriptor *descriptor, se_sink algorithms,
                                 se_sink errors) {
  se_algorithm loops = {.struct_size = SE_SIZE(se_algorithm, name), .name = "loops"};
  algorithms.put(algorithms.context, &loops);
  return SE_OK;
}

static se_status create_plan(void *self, const se_descriptor *descriptor, const char *algorithm,
                             se_sink plans, se_sink errors) {
  gemm parsed;
  const char *refusal = parse(descriptor, &parsed);
  if (refusal) return se_fail(errors, SE_UNSUPPORTED, refusal);

  gemm *g = malloc(sizeof *g);
  if (!g) return se_fail(errors, SE_OUT_OF_MEMORY, "example-c cannot allocate a plan");
  *g = parsed;
  se_plan plan = {
      .struct_size = SE_SIZE(se_plan, execute),
      .self = g,
      .release = free,
      .execute = execute,
  };
  plans.put(plans.context, &plan);
  return SE_OK;
}

/* The library has no state, so it needs no `self` and no `release`. */
static se_status open_library(void *self, size_t ordinal, se_sink libraries, se_sink errors) {
  se_library library = {
      .struct_size = SE_SIZE(se_library, create_plan),
      .list_algorithms = list_algorithms,
      .create_plan = create_plan,
  };
  libraries.put(libraries.context, &library);
  return SE_OK;
}

static se_status register_entries(void *self, const se_host *host, se_sink errors) {
  se_factory factory = {
      .struct_size = SE_SIZE(se_factory, open),
      .platform = "cpu",
      .kind = "blas",
      .provider = "example-c",
      .open = open_library,
  };
  host->factories.put(host->factories.context, &factory);
  return SE_OK;
}

const se_plugin *stream_executor_plugin(size_t index) {
  static const se_plugin plugin = {
      .struct_size = SE_SIZE(se_plugin, register_entries),
      .abi_major = SE_ABI_MAJOR,
      .abi_minor = SE_ABI_MINOR,
      .name = "example-c",
      .register_entries = register_entries,
  };
  return index == 0 ? &plugin : NULL;
}
