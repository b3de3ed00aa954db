/* Merges the demands on a string. */
#include "grammar/automaton.h"
#include "grammar/compiler.h"
#include "grammar/formats.h"

#define MAX_PATTERNS 8

typedef struct PatternSet {
    TextView sources[MAX_PATTERNS];
    uint32_t count, min;
    TextAutomaton built;
} PatternSet;

static void add_pattern(SchemaCompiler *compiler, PatternSet *set, TextView source) {
    if (set->count == MAX_PATTERNS) {
        compiler_fail(compiler, "more than %d patterns apply to one string", MAX_PATTERNS);
    } else {
        set->sources[set->count++] = source;
    }
}

static void add_format(SchemaCompiler *compiler, PatternSet *set, const Value *name) {
    const char *pattern = format_pattern(name);
    if (pattern != NULL && *pattern == '\0') {
        COMPILER_REFUSE(compiler,
                        "the \"format\" %s cannot be enforced while decoding. Leave it out",
                        name->string);
    } else if (pattern != NULL) {
        add_pattern(compiler, set, text_of(pattern));
    }
}

static const PatternSet *find_built(SchemaCompiler *compiler, const PatternSet *wanted) {
    const PatternSet *sets = compiler->automata.data;
    (void)compiler_spend(compiler, compiler->automata.size / sizeof *sets);
    for (size_t i = 0; i < compiler->automata.size / sizeof *sets; i++) {
        bool equal = sets[i].count == wanted->count && sets[i].min == wanted->min;
        for (uint32_t k = 0; equal && k < wanted->count; k++) {
            equal = compiler_spend(compiler, 1 + wanted->sources[k].length / 64) &&
                    text_equals(sets[i].sources[k], wanted->sources[k]);
        }
        if (equal) {
            return &sets[i];
        }
    }
    return NULL;
}

/* Returns whether a string is left. */
static bool apply(SchemaCompiler *compiler, PatternSet *set, GrammarShape *shape) {
    const PatternSet *known = find_built(compiler, set);
    shape->text = known != NULL ? known->built : (TextAutomaton){0};
    if (known == NULL && set->count > 0 && compiler_is_well(compiler)) {
        const char *reason = NULL;
        const snug_status status = automaton_build(compiler->grammar, set->sources, set->count,
                                                   shape, compiler->steps_left, &reason);
        if (compiler_has_memory(compiler, status != SNUG_NO_FIT) && status != SNUG_OK) {
            COMPILER_REFUSE(compiler, "the \"pattern\" %.200s cannot be enforced: %s",
                            set->sources[0].data, reason);
        }
        set->built = shape->text;
        (void)compiler_append(compiler, &compiler->automata, set, sizeof *set);
    }
    return compiler_is_well(compiler) && automaton_may_finish(compiler->grammar, shape, 0, 0);
}

bool shapes_merge_text(SchemaCompiler *compiler, bool with_formats, GrammarShape *shape) {
    shapes_merge_lengths(compiler, KEY_MIN_LENGTH, KEY_MAX_LENGTH, shape);
    PatternSet set = {.min = shape->min};
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *pattern = compiler->said[i].of[KEY_PATTERN];
        if (pattern != NULL) {
            add_pattern(compiler, &set, schema_text(pattern));
        } else if (compiler->plain.items[i].kind == DEMAND_KEY_PATTERN) {
            add_pattern(compiler, &set, text_of(compiler->plain.items[i].source->key));
        }
    }
    const uint32_t patterns = set.count;
    for (uint32_t i = 0; with_formats && i < compiler->plain.count; i++) {
        add_format(compiler, &set, compiler->said[i].of[KEY_FORMAT]);
    }
    if (apply(compiler, &set, shape)) {
        return true;
    }
    /* zod gives its own meaning of a format as a pattern, such as a time without a zone. */
    const bool has_both = patterns > 0 && set.count > patterns;
    set.count = patterns;
    return has_both && apply(compiler, &set, shape);
}
