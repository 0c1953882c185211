"""The ledger on Hyperledger Fabric."""
