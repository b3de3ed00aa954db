/* CMake runs this program to learn which ggml the module is being built for. */
#include <ggml.h>
#include <stdio.h>

int main(void) {
    return printf("%s (%s)", ggml_version(), ggml_commit()) < 0;
}
