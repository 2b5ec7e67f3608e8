apiVersion: v2
name: datasite
description: One hospital's Datasite daemon, with its home on a persistent volume
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
