/* peak_of REPORT COMMAND...: runs a command, writes its peak resident bytes to REPORT, and exits
 * as it did (128 + the number, for a signal). */
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **arguments) {
    const pid_t child = count < 3 ? -1 : fork();
    if (child == 0) {
        execvp(arguments[2], arguments + 2);
        perror(arguments[2]);
        _exit(127);
    }
    int status;
    struct rusage usage;
    if (child < 0 || wait4(child, &status, 0, &usage) != child) {
        return 126;
    }
    FILE *report = fopen(arguments[1], "w");
    if (report == NULL || fprintf(report, "%ld\n", usage.ru_maxrss * 1024) < 0 ||
        fclose(report) != 0) {
        return 126;
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
