#include "format/gguf/gguf.h"
