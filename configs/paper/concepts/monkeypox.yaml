# Table 1, monkeypox. The backbone stays as ImageNet left it, under a new head; train.finetune=true trains all of it.
model:
  name: efficientnet_b3.ra2_in1k
