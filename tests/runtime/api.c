/* The C API from C, with the model of tests/harness/ledger.py:  api LEDGER.fly LEAST_TOKENS */
#include <flyback/flyback.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                               \
  if (!(condition)) {                                                                  \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, flyback_last_error()); \
    exit(1);                                                                           \
  }
#define REFUSED(call, words) CHECK((call) == FLYBACK_ERROR && strstr(flyback_last_error(), words))

enum { kWidth = 16 };
typedef struct {
  float total[kWidth];
  int64_t count;
} Sum;

static DLTensor tokens_of(int64_t* tokens, int64_t* count, int64_t* stride) {
  const DLTensor tensor = {tokens, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, count, stride, 0};
  return tensor;
}

static flyback_status add(flyback_session* session, DLTensor tokens, Sum* sum) {
  DLManagedTensor* outputs[2];
  flyback_status status = flyback_run(session, "add", &tokens, 1, outputs, 2, NULL);
  if (status != FLYBACK_OK) {
    CHECK(outputs[0] == NULL && outputs[1] == NULL);
    return status;
  }
  status = flyback_read(session, &outputs[0]->dl_tensor, sum->total, sizeof sum->total, NULL);
  sum->count = *(int64_t*)outputs[1]->dl_tensor.data;
  outputs[0]->deleter(outputs[0]);
  outputs[1]->deleter(outputs[1]);
  return status;
}

static int is_same(const Sum* a, const Sum* b) { return memcmp(a, b, sizeof *a) == 0; }

static void check_listing(const flyback_model* model) {
  size_t count = 0;
  const flyback_entry* entries = flyback_entries(model, &count);
  CHECK(count == 2 && !strcmp(entries[0].name, "add") && !strcmp(entries[1].name, "audit"));
  CHECK(entries[0].input_count == 1 && entries[0].output_count == 2);
  const flyback_argument *tokens = &entries[0].inputs[0], *total = &entries[0].outputs[0];
  CHECK(!strcmp(tokens->name, "tokens") && tokens->ndim == 1 && tokens->shape[0] == -1);
  CHECK(tokens->dtype.code == kDLInt && tokens->dtype.bits == 64 && !tokens->is_written);
  CHECK(!strcmp(total->description, "float32[16]") && total->shape[0] == kWidth);
}

static void check_state(flyback_session* session, flyback_session* other) {
  int64_t dense[] = {1, 2, 3}, spread[] = {1, 0, 2, 0, 3}, wild[] = {1, 99, 3}, count = 3, two = 2;
  Sum first, again;
  CHECK(add(session, tokens_of(dense, &count, NULL), &first) == FLYBACK_OK && first.count == 3);
  CHECK(add(session, tokens_of(dense, &count, NULL), &again) == FLYBACK_OK);
  CHECK(!is_same(&first, &again));
  REFUSED(add(session, tokens_of(wild, &count, NULL), &again), "an index is out of range");
  CHECK(add(other, tokens_of(spread, &count, &two), &again) == FLYBACK_OK);
  CHECK(is_same(&first, &again));
  int64_t backwards[] = {3, 0, 2, 0, 1}, minus_two = -2;
  CHECK(flyback_reset(other, NULL) == FLYBACK_OK);
  CHECK(add(other, tokens_of(backwards + 4, &count, &minus_two), &again) == FLYBACK_OK);
  CHECK(is_same(&first, &again));
  CHECK(flyback_reset(session, NULL) == FLYBACK_OK);
  CHECK(add(session, tokens_of(dense, &count, NULL), &again) == FLYBACK_OK);
  CHECK(is_same(&first, &again) && flyback_synchronize(session, NULL) == FLYBACK_OK);
}

static void check_refusals(flyback_session* session, const char* least_tokens) {
  int64_t many[65] = {0}, count = 65;
  DLTensor tokens = tokens_of(many, &count, NULL);
  DLManagedTensor* outputs[2];
  Sum sum;
  const char* range = strcmp(least_tokens, "1") == 0
                          ? "dimension 0 of the input 'tokens' must be from 1 to 64, but is 65"
                          : "dimension 0 of the input 'tokens' must be from 0 to 64, but is 65";
  REFUSED(add(session, tokens, &sum), range);
  count = 1;
  REFUSED(flyback_run(session, "sum", &tokens, 1, outputs, 2, NULL), "it has add, audit");
  REFUSED(flyback_run(session, NULL, &tokens, 1, outputs, 1, NULL), "gives 2 outputs");
  REFUSED(flyback_run(session, NULL, NULL, 0, outputs, 2, NULL), "takes 1 inputs (tokens)");
  REFUSED(flyback_run(NULL, NULL, &tokens, 1, outputs, 2, NULL), "'session' must not be null");
  REFUSED(flyback_read(session, &tokens, many, 7, NULL), "has 8 bytes");
  tokens.dtype.bits = 32;
  REFUSED(add(session, tokens, &sum), "must be int64, but is int32");
  tokens.data = NULL;
  REFUSED(add(session, tokens, &sum), "has no data");
}

typedef struct {
  int allowed, held;
} Budget;

static void* allocate(void* context, size_t bytes, void* stream) {
  Budget* budget = context;
  (void)stream;
  if (budget->allowed-- <= 0) return NULL;
  ++budget->held;
  return aligned_alloc(256, (bytes + 255) / 256 * 256);
}

static void release(void* context, void* memory, void* stream) {
  (void)stream;
  --((Budget*)context)->held;
  free(memory);
}

/* Whichever allocation fails, the call has changed nothing. */
static void check_allocator(const flyback_model* model) {
  int64_t tokens[] = {1, 2, 3}, count = 3;
  Sum sums[3];
  for (int allowed = 0; allowed < 3; ++allowed) {
    Budget budget = {allowed, 0};
    const flyback_allocator allocator = {&budget, allocate, release};
    flyback_session* session = NULL;
    CHECK(flyback_session_new(model, &allocator, &session) == FLYBACK_OK);
    if (allowed < 2) {
      CHECK(add(session, tokens_of(tokens, &count, NULL), sums) == FLYBACK_OUT_OF_MEMORY);
      budget.allowed = 2;
    }
    CHECK(add(session, tokens_of(tokens, &count, NULL), &sums[allowed]) == FLYBACK_OK);
    flyback_session_free(session);
    CHECK(budget.held == 0 && is_same(&sums[0], &sums[allowed]));
  }
}

int main(int count, char** words) {
  flyback_model* model = NULL;
  flyback_session *session = NULL, *other = NULL;
  CHECK(count == 3);
  REFUSED(flyback_load(words[0], 0, &model), "is not a valid .fly file");
  CHECK(model == NULL && flyback_load(words[1], 0, &model) == FLYBACK_OK);
  check_listing(model);
  size_t entries = 0;
  if (flyback_entries(model, &entries)->outputs[0].device.device_type == kDLCPU)
    check_allocator(model);
  CHECK(flyback_session_new(model, NULL, &session) == FLYBACK_OK);
  CHECK(flyback_session_new(model, NULL, &other) == FLYBACK_OK);
  flyback_model_free(model);
  check_refusals(session, words[2]);
  check_state(session, other);
  flyback_session_free(session);
  flyback_session_free(other);
  return 0;
}
