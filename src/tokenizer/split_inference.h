#include "tokenizer/gguf/split_inference.h"
