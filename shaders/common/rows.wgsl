// The pass's row descriptions and page tables, and the layout of the KV cache.
//
// A cache slot holds one token: for each KV head, an entry of its key and then its value, as 16-bit
// floats. With Q8 they are bytes, and a word follows for each 32: their largest magnitudes, as bfloat16.
// Latent attention has no values. An indexer's entry follows the others.
// A dispatch sees one of the cache's buffers, which holds `slots` slots from `first_slot`.

const PAGE_TOKENS = 16u;
const ROW_WORDS = 8u;
const ROW_SLOT = 0u;     // where this row's key and value go
const ROW_PAGES = 1u;    // where its sequence's page table starts in `tables`
const ROW_POSITION = 2u;
const ROW_TRUNK = 3u;    // it sees every entry of its sequence before this one...
const ROW_ANCESTORS = 4u;   // ...and, of the next 128, those whose bits are set here

@group(0) @binding(1) var<storage, read> tables: array<u32>;

fn row_field(row: u32, field: u32) -> u32 {
    return tables[p.rows_at + row * ROW_WORDS + field];
}
