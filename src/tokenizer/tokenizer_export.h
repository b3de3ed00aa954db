#include "tokenizer/gguf/export.h"
