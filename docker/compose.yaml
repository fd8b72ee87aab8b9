# Set TUNER_TOKEN and TUNER_ADMIN_TOKEN first. Then, in this folder:
#
#   docker compose up -d                        the service on SQLite, at port 8000
#   docker compose --profile demo up            the same, with a simulated job
#   docker compose up -d replica                two replicas on PostgreSQL, at ports 8001 and 8002;
#                                               this also needs POSTGRES_PASSWORD
name: nccl-tuner

x-tokens: &tokens
  TUNER_TOKEN: ${TUNER_TOKEN:?set TUNER_TOKEN to a long random string}
  TUNER_ADMIN_TOKEN: ${TUNER_ADMIN_TOKEN:?set TUNER_ADMIN_TOKEN to another long random string}

x-tuner: &tuner
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment: *tokens
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

services:
  tuner:
    <<: *tuner
    ports: ["8000:8000"]
    volumes: [sqlite:/data]

  job:
    <<: *tuner
    profiles: [demo]
    command: [simulate, --url, "http://tuner:8000", --workload, demo]
    restart: "no"
    healthcheck:
      disable: true
    depends_on:
      tuner:
        condition: service_healthy

  replica:
    <<: *tuner
    profiles: [postgres]
    environment:
      <<: *tokens
      TUNER_DB: postgresql://tuner@postgres/tuner
      PGPASSWORD: ${POSTGRES_PASSWORD-}
    ports: ["8001-8002:8000"]
    deploy:
      replicas: 2
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    profiles: [postgres]
    image: postgres:15
    environment:
      POSTGRES_USER: tuner
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD-} # The image refuses to start without one.
    volumes: [postgres:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tuner]
      interval: 3s
      retries: 20

volumes:
  sqlite:
  postgres:
