#include "engine/speculation/tree.h"

#include <string.h>

static uint16_t append(GuessTree *tree, Guess guess) {
    const uint16_t node = (uint16_t)tree->count++;
    guess.first_child = guess.favourite = guess.slot = guess.row = NO_NODE;
    tree->nodes[node] = guess;
    tree->order[node] = node;
    return node;
}

void tree_start(GuessTree *tree, uint32_t roots) {
    tree->count = 0;
    tree->roots = roots;
    for (uint32_t i = 0; i < roots; i++) {
        (void)append(tree, (Guess){.chance = 1, .parent = NO_NODE, .job = (uint8_t)i});
    }
}

uint16_t tree_add(GuessTree *tree, uint16_t parent, int32_t token, GuessSource source, Odds odds) {
    if (tree->count == TREE_MAX_NODES) {
        return NO_NODE;
    }
    Guess *above = &tree->nodes[parent];
    above->first_child = append(tree, (Guess){.token = token,
                                              .odds = odds,
                                              .text_odds = source != FROM_MODEL ? odds : (Odds){0},
                                              .chance = above->chance * odds.value,
                                              .parent = parent,
                                              .next_sibling = above->first_child,
                                              .job = above->job,
                                              .depth = above->depth + 1,
                                              .source = source});
    return above->first_child;
}

uint16_t tree_find(const GuessTree *tree, uint16_t parent, int32_t token) {
    uint16_t child = tree->nodes[parent].first_child;
    while (child != NO_NODE && tree->nodes[child].token != token) {
        child = tree->nodes[child].next_sibling;
    }
    return child;
}

uint16_t tree_best_child(const GuessTree *tree, uint16_t parent) {
    const Guess *nodes = tree->nodes;
    uint16_t best = nodes[parent].first_child;
    for (uint16_t child = best; child != NO_NODE; child = nodes[child].next_sibling) {
        best = nodes[child].odds.value >= nodes[best].odds.value ? child : best;
    }
    return best;
}

/* A child is never likelier than its parent, and was added later, so it comes after it. */
static bool comes_before(const GuessTree *tree, uint16_t a, uint16_t b) {
    const float first = tree->nodes[a].chance, second = tree->nodes[b].chance;
    return first > second || (first == second && a < b);
}

void tree_rank(GuessTree *tree, bool branches) {
    for (uint32_t i = tree->roots; i < tree->count; i++) {
        Guess *guess = &tree->nodes[i];
        const float above = tree->nodes[guess->parent].chance;
        const bool counts = above >= 0 && (branches || tree_best_child(tree, guess->parent) == i);
        guess->chance = counts ? above * guess->odds.value : -1;
    }
    /* The order changes little between calls, so an insertion sort is the quickest. */
    for (uint32_t i = 1; i < tree->count; i++) {
        const uint16_t node = tree->order[i];
        uint32_t at = i;
        for (; at > 0 && comes_before(tree, node, tree->order[at - 1]); at--) {
            tree->order[at] = tree->order[at - 1];
        }
        tree->order[at] = node;
    }
}

uint32_t tree_path(const GuessTree *tree, uint16_t node, int32_t *tokens) {
    for (const Guess *at = &tree->nodes[node]; at->depth > 0; at = &tree->nodes[at->parent]) {
        tokens[at->depth - 1] = at->token;
    }
    return tree->nodes[node].depth;
}

/* The least likely of a node's chosen children that has no row yet, or NO_NODE. */
static uint16_t next_branch(const GuessTree *tree, uint16_t parent) {
    uint16_t next = NO_NODE;
    for (uint16_t child = tree->nodes[parent].first_child; child != NO_NODE;
         child = tree->nodes[child].next_sibling) {
        if (tree->nodes[child].is_chosen && tree->nodes[child].row == NO_NODE &&
            (next == NO_NODE || comes_before(tree, next, child))) {
            next = child;
        }
    }
    return next;
}

uint32_t tree_flatten(GuessTree *tree, uint16_t root, uint16_t *rows) {
    uint32_t count = 0;
    tree->nodes[root].row = 0;
    for (uint16_t at = root; at != NO_NODE;) {
        const uint16_t child = next_branch(tree, at);
        if (child != NO_NODE) {
            rows[count++] = child;
            tree->nodes[child].row = (uint16_t)count;
        }
        at = child != NO_NODE ? child : tree->nodes[at].parent;
    }
    bool is_written[TREE_MAX_SLOTS] = {false};
    for (uint32_t i = count; i-- > 0;) {
        Guess *guess = &tree->nodes[rows[i]];
        guess->stays_cached = !is_written[guess->depth];
        is_written[guess->depth] = true;
    }
    return count;
}

TreeRow tree_row(const GuessTree *tree, uint16_t node, uint32_t text_length) {
    TreeRow row = {text_length - 1 + tree->nodes[node].depth, text_length, {0}};
    memset(row.hidden, UINT8_MAX, sizeof row.hidden);
    for (const Guess *at = &tree->nodes[node]; at->depth > 0; at = &tree->nodes[at->parent]) {
        row.hidden[at->slot / 64] &= ~(UINT64_C(1) << at->slot % 64);
    }
    return row;
}
