# The 17 VAEs of Hassanaly et al. 2023 with the presets' short schedules, on any table
methods:
  - {name: ae, extends: vae3d/ae}
  - {name: vae, extends: vae3d/vae}
  - {name: vamp, extends: vae3d/vamp}
  - {name: rae-gp, extends: vae3d/rae-gp}
  - {name: rae-l2, extends: vae3d/rae-l2}
  - {name: vqvae, extends: vae3d/vqvae}
  - {name: iwae, extends: vae3d/iwae}
  - {name: linear-nf, extends: vae3d/linear-nf}
  - {name: iaf, extends: vae3d/iaf}
  - {name: beta-vae, extends: vae3d/beta-vae}
  - {name: beta-tc-vae, extends: vae3d/beta-tc-vae}
  - {name: factor-vae, extends: vae3d/factor-vae}
  - {name: info-vae, extends: vae3d/info-vae}
  - {name: wae, extends: vae3d/wae}
  - {name: aae, extends: vae3d/aae}
  - {name: msssim-vae, extends: vae3d/msssim-vae}
  - {name: vaegan, extends: vae3d/vaegan}
