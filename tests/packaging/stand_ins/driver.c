// Stands in for NVIDIA's driver. STAND_IN_CUDA is its version, and STAND_IN_GPUS its GPUs, as in "86 90".
#include <stdio.h>
#include <stdlib.h>

static int capabilities[2], count;

int cuInit(unsigned flags) {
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
