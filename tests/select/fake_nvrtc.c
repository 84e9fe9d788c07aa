/* A stand-in for NVRTC of the version MAJOR.8. It compiles nothing, and its log tells what it was
 * asked. With a signal's number in RAISE, it raises that and waits to be cancelled. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int kArchs[] = {75, 80, 86, 87, 89, 90, 100, 101, 120};
static char log_text[200];
static int (*wants_to_stop)(void*, void*);

int nvrtcVersion(int* major, int* minor) {
  *major = MAJOR, *minor = 8;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = sizeof kArchs / sizeof *kArchs;
  return 0;
}

int nvrtcGetSupportedArchs(int* archs) {
  memcpy(archs, kArchs, sizeof kArchs);
  return 0;
}

int nvrtcSetFlowCallback(void* program, int (*callback)(void*, void*)) {
  wants_to_stop = callback;
  return 0;
}

int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  const char* number = getenv("RAISE");
  if (number != NULL) {
    raise(atoi(number));
    while (!wants_to_stop(NULL, NULL)) {
    }
    fputs("cancelled", stdout);
    fflush(stdout);
  }
  snprintf(log_text, sizeof log_text, "NVRTC %d got %s", MAJOR, options[0]);
  return 1;
}

int nvrtcGetProgramLogSize(void* program, size_t* bytes) {
  *bytes = sizeof log_text;
  return 0;
}

int nvrtcGetProgramLog(void* program, char* to) {
  memcpy(to, log_text, sizeof log_text);
  return 0;
}

int nvrtcCreateProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }
int nvrtcGetCUBINSize(void) { return 1; }
int nvrtcGetCUBIN(void) { return 1; }
int nvrtcGetPTXSize(void) { return 1; }
int nvrtcGetPTX(void) { return 1; }
