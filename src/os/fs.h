#include "os/file.h"

#define fs_file_bytes os_path_file_bytes
#define fs_free_bytes os_path_free_bytes
#define fs_next_hole os_file_next_hole
#define fs_make_parents os_path_make_parents
#define fs_open os_file_open_writable
#define fs_write os_file_write
#define fs_sync os_file_sync
#define fs_replace os_path_write_file
#define fs_rename os_path_rename
#define fs_remove os_path_remove
