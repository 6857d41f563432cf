// Asks llama.cpp about every token. From Python, the calls would add a fifth to a model's load.

#include "llama.h"

extern "C" {
LLAMA_API void puna_describe_tokens(const llama_vocab * vocabulary, int32_t * attributes,
                                    bool * is_ending);
}

// Both arrays have a place for each token.
void puna_describe_tokens(const llama_vocab * vocabulary, int32_t * attributes, bool * is_ending) {
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocabulary); ++token) {
        attributes[token] = llama_vocab_get_attr(vocabulary, token);
        is_ending[token] = llama_vocab_is_eog(vocabulary, token);
    }
}
