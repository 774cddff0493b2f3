"""What every other part needs: errors, sizes, strict JSON, safe writes, and private names of other libraries."""
