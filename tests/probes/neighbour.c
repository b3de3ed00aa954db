/* neighbour: takes memory that the kernel cannot reclaim. Each line of input is a number of bytes
 * to add, and is answered with an empty line once they are resident. It exits when input ends. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(void) {
    for (char line[32]; fgets(line, sizeof line, stdin) != NULL;) {
        if (mmap(NULL, strtoull(line, NULL, 10), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) == MAP_FAILED) {
            perror("neighbour");
            return 1;
        }
        if (puts("") < 0 || fflush(stdout) != 0) {
            return 1;
        }
    }
    return 0;
}
