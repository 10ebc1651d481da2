// Stands in for libtpu, which needs real chips. It is a PJRT plugin of its own, whose devices are
// those of a private copy of the emulator. Compile it with:
//   EMULATOR  the path of that copy
//   MINOR     the PJRT minor version that it claims
//   BROKEN    1 if creating a client is to fail
//   EMPTY     if defined, a client has no devices

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The words of the table: its size, its version, and three of its functions.
enum { SIZE = 0, VERSION = 4, PLUGIN_ATTRIBUTES = 9, CLIENT_CREATE = 15, CLIENT_DEVICES = 20 };
static const char VARIABLE[] = "TPUSIM_SETTINGS";

typedef void *Call(void *arguments);
static size_t table[512];
static const size_t *emulator;

// Calls `function` with the emulator's settings in place of the launcher's.
static void *with_own_settings(Call *function, void *arguments) {
  const char *theirs = getenv(VARIABLE);
  char *saved = theirs ? strdup(theirs) : NULL;
  setenv(VARIABLE, BROKEN ? "the chips are in use" : "{\"slice\": \"v5e-4\"}", 1);
  void *result = function(arguments);
  saved ? setenv(VARIABLE, saved, 1) : unsetenv(VARIABLE);
  free(saved);
  return result;
}

static void *create_client(void *arguments) {
  return with_own_settings((Call *)emulator[CLIENT_CREATE], arguments);
}

// Claims a StableHLO newer than the emulator reads, so programs compile only if that is capped.
static void *attributes(void *arguments) {
  static const char name[] = "stablehlo_current_version";
  static const int64_t version[] = {1, 99, 0};
  static const size_t attribute[] = {56, 0, (size_t)name, sizeof name - 1, 2, (size_t)version, 3};
  ((size_t *)arguments)[2] = (size_t)attribute;
  ((size_t *)arguments)[3] = 1;
  return NULL;
}

#ifdef EMPTY
static void *no_devices(void *arguments) {
  ((size_t *)arguments)[4] = 0;
  return NULL;
}
#endif

const void *GetPjrtApi(void) {
  emulator = with_own_settings((Call *)dlsym(dlopen(EMULATOR, RTLD_NOW), "GetPjrtApi"), NULL);
  memcpy(table, emulator, emulator[SIZE]);
  ((int32_t *)&table[VERSION])[1] = MINOR;
  table[PLUGIN_ATTRIBUTES] = (size_t)attributes;
  table[CLIENT_CREATE] = (size_t)create_client;
#ifdef EMPTY
  table[CLIENT_DEVICES] = (size_t)no_devices;
#endif
  return table;
}
