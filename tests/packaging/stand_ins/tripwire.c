// Ends the process that loads it.
#include <unistd.h>

__attribute__((constructor)) static void trip(void) { _exit(86); }
