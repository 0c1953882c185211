# One party's agent, from the folder that `dppfl init` made for it. See docs/deployment.md.
services:
  agent:
    image: dppfl:local
    build: {context: .., dockerfile: compose/Dockerfile}
    init: true
    cap_drop: [ALL]
    user: ${AGENT_USER:?the UID:GID that owns the folder}
    environment: {USER: dppfl, HOME: /tmp}
    volumes: ["${AGENT_FOLDER:?the absolute path of the agent's folder}:/agent"]
    command: [agent, /agent]
    restart: on-failure
