// Stands in for NVIDIA's driver. STAND_IN_CUDA is its version, and STAND_IN_GPUS its GPUs, as in "86 90".
// STAND_IN_STATUS is an error for it to give as it starts.
#include <stdio.h>
#include <stdlib.h>

static int capabilities[2], count;

int cuInit(unsigned flags) {
    if (getenv("STAND_IN_STATUS")) return atoi(getenv("STAND_IN_STATUS"));
    count = sscanf(getenv("STAND_IN_GPUS"), "%d %d", &capabilities[0], &capabilities[1]);
    return count > 0 ? 0 : 100;
}
int cuDriverGetVersion(int * version) { return *version = atoi(getenv("STAND_IN_CUDA")), 0; }
int cuDeviceGetCount(int * found) { return *found = count, 0; }
int cuDeviceGet(int * device, int index) { return *device = index, 0; }
int cuDeviceGetName(char * name, int room, int device) { return snprintf(name, room, "Stand-in %d", device), 0; }
int cuDeviceGetAttribute(int * value, int attribute, int device) {
    *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10;
    return attribute != 75 && attribute != 76;
}

// It stands in for NVIDIA's management library too.
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void ** device) { return *getenv("STAND_IN_GPUS") ? 0 : 2; }
int nvmlDeviceGetName(void * device, char * name, unsigned room) { return cuDeviceGetName(name, room, 0); }
