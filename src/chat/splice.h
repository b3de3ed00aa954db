/* Edits of a template's output. Some templates have no place for the text beside a call. In a turn
 * of its own, it would teach the model to stop before it calls, so it is put where the model wrote
 * it: before whatever opens the call. */
#ifndef SNUG_CHAT_SPLICE_H
#define SNUG_CHAT_SPLICE_H

#include "chat/compose.h"

/* Puts an anchor for the text in the name of the first of `calls`. `most` bounds the splices of one
 * composer. */
void splice_before_calls(composer *work, jinja_input calls, jinja_input text, uint32_t most);

/* Takes out anchors and hidden bytes, and inserts each text whose anchor follows `opening`. If
 * memory runs out, it releases the output and returns false. */
bool splice_output(const composer *work, text_view opening, jinja_output *output);

#endif
