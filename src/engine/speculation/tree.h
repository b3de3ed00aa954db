/* The guesses of one round, as a tree for each job. A node stands for a job's text followed by the
 * tokens on the path to it, and a root for the text alone. */
#ifndef SNUG_ENGINE_SPECULATION_TREE_H
#define SNUG_ENGINE_SPECULATION_TREE_H

#include "backend/cpu/cpu.h"

#define MOST_GUESSES (TREE_MAX_SLOTS - 1)
/* With more jobs than this, a pass is bound by arithmetic and guesses cannot pay. */
#define MOST_DRAFTING_JOBS 32
#define TREE_MAX_NODES 1024
#define NO_NODE UINT16_MAX

typedef enum GuessSource {
    FROM_MODEL,
    FROM_TEXT, /* what followed the same tokens in the job's text or in an earlier answer */
    FROM_PREDICTION,
    FROM_SCHEMA
} GuessSource;

/* The chance that a guess is right, given that its parent is. */
typedef struct Odds {
    float prior;   /* what its source says */
    float value;   /* corrected by how earlier guesses of its class did */
    uint8_t group; /* its class */
} Odds;

typedef struct Guess {
    int32_t token;
    Odds odds;
    Odds text_odds; /* by its source alone; all 0 for FROM_MODEL */
    float chance;   /* that the whole path is right; negative if it is ruled out */
    uint16_t parent, first_child, next_sibling;
    uint16_t favourite; /* the child that the drafter has ranked first, or NO_NODE */
    uint16_t
        slot; /* its number among the job's guesses that the drafter has evaluated; or NO_NODE */
    uint16_t row; /* its row among the job's logits in the target's pass; or NO_NODE */
    uint8_t job, depth, source;
    bool is_expanded;  /* the drafter has proposed its children */
    bool is_chosen;    /* the target checks it */
    bool stays_cached; /* no later branch of that pass overwrites its keys and values */
} Guess;

typedef struct GuessTree {
    Guess nodes[TREE_MAX_NODES];    /* the roots come first, and a parent before its children */
    uint16_t order[TREE_MAX_NODES]; /* the likeliest first, as of tree_rank */
    uint32_t count, roots;
} GuessTree;

void tree_start(GuessTree *tree, uint32_t roots);
/* Returns NO_NODE if the tree is full. */
uint16_t tree_add(GuessTree *tree, uint16_t parent, int32_t token, GuessSource source, Odds odds);
/* Returns NO_NODE if `parent` has no child with this token. */
uint16_t tree_find(const GuessTree *tree, uint16_t parent, int32_t token);
/* The likeliest child, or NO_NODE. */
uint16_t tree_best_child(const GuessTree *tree, uint16_t parent);
/* Updates all chances and the order. Unless `branches`, only the likeliest child of a node counts.
 */
void tree_rank(GuessTree *tree, bool branches);
/* Writes the tokens on the path to a node, and returns their number. */
uint32_t tree_path(const GuessTree *tree, uint16_t node, int32_t *tokens);

/* Lists the chosen nodes under a root, without it, in depth-first order, and gives them their rows.
 * The likeliest branch comes last, so that it is the one left in the KV cache. Returns the count.
 */
uint32_t tree_flatten(GuessTree *tree, uint16_t root, uint16_t *rows);

/* How a drafter's pass must mask an evaluated node, whose job's text has `text_length` tokens. */
TreeRow tree_row(const GuessTree *tree, uint16_t node, uint32_t text_length);

#endif
