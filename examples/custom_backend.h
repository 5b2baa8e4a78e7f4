#pragma once

/// Registers the back end "TOY", which is written against Pellucid's public headers alone. Call it once.
void register_toy_backend();
