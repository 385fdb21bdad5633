/* For LD_PRELOAD: makes Open MPI report the version in the variable LIBRARY_VERSION. */
#include <stdio.h>
#include <stdlib.h>

int PMPI_Get_library_version(char *text, int *length) {
    *length = sprintf(text, "Open MPI v%s, package: a test", getenv("LIBRARY_VERSION"));
    return 0;
}
