# The two-organisation network of compose/local/fabric, in containers. See docs/fabric.md.
#
#   export FABRIC_DIR=$PWD/runs/fabric FABRIC_USER=$(id -u):$(id -g)
#   compose/local/fabric "$FABRIC_DIR" --write-for-compose
#   docker compose --file compose/fabric.yaml up --detach
#   compose/local/fabric "$FABRIC_DIR" --deploy
#
# Each container sees its own folder and no other, and none gets the Docker socket.
name: dppfl-fabric

x-node: &node
  restart: unless-stopped
  user: ${FABRIC_USER:?set FABRIC_USER to the UID:GID that owns FABRIC_DIR}
  working_dir: /node
  environment:
    FABRIC_CFG_PATH: /node

x-peer: &peer
  <<: *node
  image: hyperledger/fabric-peer:${FABRIC_VERSION:-3.1.5}
  command: [peer, node, start]

x-chaincode: &chaincode
  <<: *node
  build:
    context: ..
    dockerfile: compose/Dockerfile
  entrypoint:
    - dppfl
    - chaincode
    - serve
    - package.tar.gz
    - --tls-ca=tls/ca.crt
    - --tls-certificate=tls/server.crt
    - --tls-key=tls/server.key
    - --writer=Org1MSP
    - --writer=Org2MSP

services:
  orderer:
    <<: *node
    image: hyperledger/fabric-orderer:${FABRIC_VERSION:-3.1.5}
    command: [orderer]
    volumes: ["${FABRIC_DIR:?set FABRIC_DIR to the network's folder}/orderer:/node"]
    ports: ["127.0.0.1:7050:7050", "127.0.0.1:7053:7053"]

  peer1:
    <<: *peer
    volumes: ["${FABRIC_DIR}/peer1:/node"]
    ports: ["127.0.0.1:7051:7051"]

  peer2:
    <<: *peer
    volumes: ["${FABRIC_DIR}/peer2:/node"]
    ports: ["127.0.0.1:7052:7052"]

  chaincode1:
    <<: *chaincode
    command: [--listen=0.0.0.0:7054]
    volumes: ["${FABRIC_DIR}/chaincode1:/node:ro"]

  chaincode2:
    <<: *chaincode
    command: [--listen=0.0.0.0:7055]
    volumes: ["${FABRIC_DIR}/chaincode2:/node:ro"]
