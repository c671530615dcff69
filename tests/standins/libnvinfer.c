/* Stand-in for libnvinfer: only the version functions, for the version that it is compiled with. */
int getInferLibVersion(void) { return MAJOR * (MAJOR < 10 ? 1000 : 10000) + MINOR * 100 + PATCH; }

#if MAJOR >= 10
int getInferLibMajorVersion(void) { return MAJOR; }
int getInferLibMinorVersion(void) { return MINOR; }
int getInferLibPatchVersion(void) { return PATCH; }
int getInferLibBuildVersion(void) { return BUILD; }
#endif
