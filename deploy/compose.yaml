# Three sites that open no port, and their relay, on one machine. See docs/operators.md.
name: datasite

x-locked-down: &locked-down
  image: datasite:cpu
  pull_policy: never
  user: "10001:10001"
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]

x-site: &site
  <<: *locked-down
  restart: unless-stopped
  depends_on:
    relay: {condition: service_healthy}

services:
  relay:
    <<: *locked-down
    restart: unless-stopped
    command: [datasite, relay, --address, "relay:7444"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import socket; socket.create_connection(("127.0.0.1", 7444), 5).close()
      interval: 5s
    networks: [north, south, east, researcher]

  north:
    <<: *site
    command: [datasite-start, north, --relay, "relay:7444"]
    volumes: ["north:/var/lib/datasite"]
    networks: [north]

  south:
    <<: *site
    command: [datasite-start, south, --relay, "relay:7444"]
    volumes: ["south:/var/lib/datasite"]
    networks: [south]

  east:
    <<: *site
    command: [datasite-start, east, --relay, "relay:7444"]
    volumes: ["east:/var/lib/datasite"]
    networks: [east]

  # Started only by `docker compose run researcher ...`.
  researcher:
    <<: *locked-down
    profiles: [researcher]
    command: [python]
    healthcheck: {disable: true}
    volumes: ["researcher:/var/lib/datasite"]
    networks: [researcher]

# Each site can reach the relay, and nothing else.
networks:
  north: {internal: true}
  south: {internal: true}
  east: {internal: true}
  researcher: {internal: true}

volumes:
  north:
  south:
  east:
  researcher:
