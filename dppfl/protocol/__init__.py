"""The protocol's pure rules: field, shares, masks, grouping, reputation and the contract."""
