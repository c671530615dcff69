/* Stand-in for the CUDA driver. STANDIN_GPUS lists the devices as "name:major.minor:SMs;...". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static struct { char name[64]; int major, minor, multiprocessors; } gpus[8];
static int count;

int cuInit(unsigned flags) {
  const char *list = getenv("STANDIN_GPUS");
  while (list && count < 8 &&
         sscanf(list, "%63[^:]:%d.%d:%d", gpus[count].name, &gpus[count].major, &gpus[count].minor,
                &gpus[count].multiprocessors) == 4) {
    count++;
    if ((list = strchr(list, ';'))) list++;
  }
  return flags ? INVALID_VALUE : count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int length, int device) {
  snprintf(name, length, "%s", gpus[device].name);
  return SUCCESS;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
  memset(uuid, device + 1, 16);
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = gpus[device].multiprocessors; return SUCCESS;
    case 75: *value = gpus[device].major; return SUCCESS;
    case 76: *value = gpus[device].minor; return SUCCESS;
    default: return INVALID_VALUE;
  }
}
